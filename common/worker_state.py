"""What a worker reports about itself, as plain types.

Routers poll this state to route requests and to answer `GET /cluster`. Both workers and routers
export it as metrics. Every default is the value for a worker that has not answered yet.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PoolUsage:
    """The pages of one KV pool, by state. The last four add up to `total`."""

    total: int = 0
    free: int = 0
    cached: int = 0
    held: int = 0
    quarantined: int = 0


@dataclass(frozen=True)
class HiSparseUsage:
    """A decode worker's HiSparse settings, and how full its hot buffers are."""

    selector: str = ""
    top_k: int = 0
    buffer_tokens: int = 0
    device_pages: int = 0
    held_device_pages: int = 0


@dataclass(frozen=True)
class WorkerTotals:
    """A worker's counters since it started. `Totals` in worker.proto explains each."""

    prefill_tokens: int = 0
    received_tokens: dict[str, int] = field(default_factory=dict)  # By transfer backend.
    failed_transfers: int = 0
    retractions: int = 0
    hisparse_swapped_bytes: int = 0
    hit_tokens: dict[str, int] = field(default_factory=dict)  # By cache tier.
    quarantined_pages: int = 0
    hisparse_hit_bytes: int = 0
    handed_back: int = 0
    checksum_mismatches: int = 0
    busy_s: float = 0.0
    written_tokens: dict[str, int] = field(default_factory=dict)  # By cache tier.
    storage_failures: int = 0
    received_pages: dict[str, int] = field(default_factory=dict)  # By cache group.


@dataclass(frozen=True)
class KVEventEndpoints:
    """The ZMQ sockets on which a worker publishes its KV events and replays missed ones."""

    address: str = ""
    replay_address: str = ""
    format: str = ""  # How page ids are computed: see `published_ids` in cache/hashing.py.
    is_open: bool = False  # The publishing socket takes readers without the cluster secret.
    replay_is_open: bool = False  # The same for the replay socket.


@dataclass(frozen=True)
class WorkerState:
    """One worker's answer to a poll."""

    # Identity.
    role: str = ""  # "prefill" or "decode".
    incarnation: str = ""  # New at each start of the process, even at the same address.
    version: str = ""
    pids: tuple[int, ...] = ()
    device: str = ""
    kernels: str = ""
    pp_size: int = 0
    tp_size: int = 0

    # The model and the settings.
    model_fingerprint: str = ""
    weights_revision: str = ""
    dtype: str = ""  # Of the weights.
    kv_dtypes: tuple[str, ...] = ()  # One for each cache group.
    page_size: int = 0
    vocabulary_digest: str = ""  # Of the tokens that grammars match. Empty without a tokenizer.
    local_prefill_tokens: int = 0  # Decode computes up to this many uncached prompt tokens itself.
    accepts_faults: bool = False  # The worker runs with --enable-fault-injection.
    # What another worker needs in order to exchange KV with this one. The router passes it on.
    handoff_peer: bytes = b""

    # Health.
    draining: bool = False
    overdue_s: float = 0.0  # How long the worker's loop has been late with a sign of progress.
    last_error: str = ""
    warning: str = ""  # Sent in a header to every client that this worker serves.
    faults_fired: Mapping[str, int] = field(default_factory=dict)  # By "POINT:ACTION".

    # Load.
    running: int = 0
    waiting: int = 0
    rooms: int = 0  # Open KV handoffs.
    other_load_tokens: int = 0  # The load from routers other than the one that asked.
    totals: WorkerTotals = field(default_factory=WorkerTotals)

    # Memory and cache.
    rss_bytes: int = 0
    pages: PoolUsage = PoolUsage()  # The main pool. Under HiSparse that is the host pool.
    other_pages: Mapping[str, PoolUsage] = field(default_factory=dict)  # "host", "window", ...
    hisparse: HiSparseUsage | None = None
    quarantine_s: float = 0.0  # The age of the oldest quarantined page.
    pending_writes: int = 0  # Prefixes on their way to the tiers below the device.
    kv_events: KVEventEndpoints | None = None
    next_event: int = 0  # The sequence number that the next batch of KV events will have.
