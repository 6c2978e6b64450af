"""What a worker reports about itself, as plain types.

Routers poll this state to route requests and to answer `GET /cluster`. Both workers and routers
export it as metrics. Every default is the value for a worker that has not answered yet.

A *page* is the unit in which KV is allocated (vLLM's block), and a *pool* is the memory of a fixed
number of pages. A *cache group* is the layers that share one pool, such as all sliding-window
layers. A *tier* is a level of the prefix cache: the device, host memory or a shared store. A
*handoff* transfers one prompt's KV from a prefill worker to a decode worker.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.common.pacing import WorkerPacing

OWN_ENGINE = "kvrelay"


@dataclass(frozen=True)
class PoolUsage:
    """The pages of one KV pool, by state. The other four fields add up to `total`."""

    total: int = 0
    free: int = 0
    cached: int = 0  # In the prefix cache, and evictable.
    held: int = 0  # In use by requests.
    quarantined: int = 0  # Not reusable yet, because a failed handoff could still write to them.


@dataclass(frozen=True)
class HiSparseUsage:
    """A decode worker's HiSparse settings, and how full its device pool is.

    HiSparse keeps a request's KV in host memory. Each step attends to the `top_k` tokens that the
    selector picks, and the request's *hot buffer* keeps recently picked KV on the device.
    """

    selector: str = ""  # "quest", or "indexer" for a model that has its own selector.
    top_k: int = 0
    buffer_tokens: int = 0  # The capacity of one request's hot buffer.
    device_pages: int = 0  # The size of the device pool.
    held_device_pages: int = 0  # The pages of the device pool that requests hold.


@dataclass(frozen=True)
class WorkerTotals:
    """A worker's counters since it started. The fields mirror `Totals` in worker.proto."""

    prefill_tokens: int = 0  # Prompt tokens that this worker computed.
    # Tokens whose KV came from a prefill worker, by transfer backend.
    received_tokens: dict[str, int] = field(default_factory=dict)
    failed_transfers: int = 0  # Handoffs that failed. Cancelled handoffs do not count.
    retractions: int = 0  # Times that a running request was preempted to free its memory.
    hisparse_swapped_bytes: int = 0  # Selected KV that had to be copied to the device.
    # Prompt tokens that were found in the prefix cache, by tier.
    hit_tokens: dict[str, int] = field(default_factory=dict)
    quarantined_pages: int = 0  # Pages that were kept from reuse after a failed handoff.
    hisparse_hit_bytes: int = 0  # Selected KV that was in a hot buffer already.
    # Requests that the worker could not finish, and returned to their routers.
    handed_back: int = 0
    checksum_mismatches: int = 0  # Received chunks of KV that did not match their checksums.
    busy_s: float = 0.0  # Time spent in steps that had work to do.
    # Tokens that were offloaded to host memory or the store, by tier.
    written_tokens: dict[str, int] = field(default_factory=dict)
    storage_failures: int = 0  # Failed calls to the store, and damaged stored pages.
    # Pages that came from a prefill worker, by cache group.
    received_pages: dict[str, int] = field(default_factory=dict)
    draft_tokens: int = 0  # Tokens that speculative decoding guessed, and a step verified.
    accepted_tokens: int = 0  # The draft tokens that were right, each of which saved a step.


@dataclass(frozen=True)
class KVEventEndpoints:
    """The ZMQ sockets on which a worker publishes its KV events and replays missed ones.

    A KV event announces a change to the worker's prefix cache.
    """

    address: str = ""
    replay_address: str = ""
    format: str = ""  # How page ids are computed: see `published_ids` in cache/hashing.py.
    # Whether each socket is unauthenticated, and so serves readers that lack the cluster secret.
    is_unauthenticated: bool = False
    replay_is_unauthenticated: bool = False


@dataclass(frozen=True)
class WorkerState:
    """One worker's answer to a poll."""

    # Identity.
    role: str = ""  # "prefill" or "decode".
    started_as: str = ""  # The role that the worker's command names. `role` differs after a switch.
    incarnation: str = ""  # A random id that changes each time the worker starts.
    engine: str = OWN_ENGINE  # Or the engine of an HTTP server, such as "vllm".
    version: str = ""  # The version of the engine.
    pids: tuple[int, ...] = ()  # The process id of each rank.
    device: str = ""
    kernels: str = ""
    pp_size: int = 0
    tp_size: int = 0

    # The model and the settings.
    model_fingerprint: str = ""  # A hash of the model's configuration.
    weights_revision: str = ""  # A hash of the loaded weights. It is unrelated to --revision.
    quantization: str = ""  # Of the weights, such as "Q4_K_M". Empty if they are not quantized.
    dtype: str = ""  # The dtype of the weights.
    kv_dtypes: tuple[str, ...] = ()  # One for each cache group.
    page_size: int = 0
    # A hash of the vocabulary that grammars are matched against. Empty on a prefill worker, and on
    # a worker without a tokenizer.
    vocabulary_digest: str = ""
    local_prefill_tokens: int = 0  # Decode computes up to this many uncached prompt tokens itself.
    accepts_faults: bool = False  # The worker runs with --enable-fault-injection.
    # A serialized `Peer` (handoff.proto): what another worker needs in order to exchange KV with
    # this worker. The router passes it to the other worker of a handoff.
    handoff_peer: bytes = b""

    # Health.
    draining: bool = False  # The worker takes no new requests.
    overdue_s: float = 0.0  # How late the heartbeat of the worker's loop is. See watchdog.py.
    last_error: str = ""  # Why the last failed handoff failed.
    warning: str = ""  # Sent in a header to every client that this worker serves.
    # How often each injected fault has fired, by "POINT:ACTION".
    faults_fired: Mapping[str, int] = field(default_factory=dict)

    # Load.
    running: int = 0  # Requests that hold pages.
    waiting: int = 0  # Requests that hold no pages yet.
    rooms: int = 0  # Handoffs in progress. A room is one attempt at a handoff, as in SGLang.
    other_load_tokens: int = 0  # The load from routers other than the one that polled.
    totals: WorkerTotals = field(default_factory=WorkerTotals)
    pacing: WorkerPacing = field(default_factory=WorkerPacing)

    # Memory and cache.
    rss_bytes: int = 0
    pages: PoolUsage = PoolUsage()  # The main pool. Under HiSparse that is the host pool.
    # The other pools, by name: "host", "window" and so on.
    other_pages: Mapping[str, PoolUsage] = field(default_factory=dict)
    hisparse: HiSparseUsage | None = None
    quarantine_s: float = 0.0  # How long the oldest page in `PoolUsage.quarantined` has been there.
    pending_writes: int = 0  # Prefixes that are still being offloaded to host memory or the store.
    kv_events: KVEventEndpoints | None = None
    next_event: int = 0  # The sequence number that the next batch of KV events will have.
