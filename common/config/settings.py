"""Every setting of a worker, a router and a cluster, declared once as a dataclass field.

`flags.py` turns the fields into flags. The engine imports this module and must run where only torch
and a few small packages are installed, so the value parsers here use no validation library.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self

from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.net.hosts_and_origins import allowed_host, allowed_origin

LOOPBACK = "127.0.0.1"
BACKEND_NAMES = ("shm", "tcp", "mooncake", "nixl", "mori", "ascend", "fake")
BACKEND_ENTRY_POINTS = "kvrelay.transfer_backends"
# The builds of the C++ kernels, which engine/kernels/cpu/build.py describes.
INSTRUCTION_SET_NAMES = (
    "avx512bf16",
    "avx512vnni",
    "avx512",
    "avxvnni",
    "avx2",
    "neondot",
    "portable",
)
POLICY_NAMES = ("kv_aware", "round_robin", "random", "power_of_two")
REASONING_PARSER_NAMES = ("auto", "none", "think", "mistral", "gemma4", "gpt_oss")
TOOL_CALL_PARSER_NAMES = (
    "auto",
    "hermes",
    "qwen3_coder",
    "mistral",
    "mistral_list",
    "llama3_json",
    "granite",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "gemma4",
    "gpt_oss",
)


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Any:
    """Make a parser that takes a finite number from `low` to `high`."""

    def parse(text: str) -> float:
        wanted = "a whole number" if kind is int else "a number"
        wanted += f" of at least {low}" if high == math.inf else f" from {low} to {high}"
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            raise ValueError(f"{text!r} is not {wanted}")
        return value

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    """Make a parser that takes only the words in `choices`."""

    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def backend_name(text: str) -> str:
    """Parse `--transfer-backend`: auto, a built-in backend or an installed plug-in."""
    if text != "auto" and text not in BACKEND_NAMES:
        plug_ins = sorted(entry_points(group=BACKEND_ENTRY_POINTS).names)
        if text not in plug_ins:
            raise ValueError(
                f"{text} is not one of {', '.join(['auto', *BACKEND_NAMES, *plug_ins])}"
            )
    return text


def folder_or_url(text: str) -> str:
    """Parse `--storage-cache`. A folder is made absolute, since workers may start elsewhere."""
    if not text.strip():
        raise ValueError("it must name a folder or a URL")
    return text if "://" in text or text.startswith("~") else str(Path(text).absolute())


def setting(default: Any, parse: Callable[[str], Any], help_text: str) -> Any:
    """Declare a field that is also a flag. A trailing `_s` is left off the flag's name."""
    return field(default=default, metadata={"parse": parse, "help": help_text})


def secret_setting(variable: str, help_text: str, min_length: int = 1) -> Any:
    """Declare a secret flag, which defaults to `$variable`. No message or repr shows its value."""

    def parse(given: str) -> str:
        if len(given) < min_length or not given.isprintable() or given != given.strip():
            raise ValueError(
                f"it must have {min_length} or more characters, and no blank at its ends"
            )
        return given

    metadata = {"parse": parse, "help": f"{help_text} (default: ${variable})", "variable": variable}
    return field(default=None, repr=False, metadata=metadata)


def list_setting(parse: Callable[[str], Any], help_text: str) -> Any:
    """Declare a flag that takes several values and may be repeated. A config file gives a list."""
    return field(default=(), metadata={"parse": parse, "help": help_text, "several": True})


def switch_setting(help_text: str) -> Any:
    """Declare a flag that takes no value."""
    return field(default=False, metadata={"help": help_text})


COUNT = number(int, 1)
PORT = number(int, 0, 65535)


@dataclass(frozen=True)
class ModelSettings:
    """Which model to serve."""

    model: str
    revision: str | None = setting(None, str, "branch, tag or commit of a hub model")
    context_length: int | None = setting(
        None, number(int, 2), "most tokens of prompt plus output (default: the model's)"
    )


@dataclass(frozen=True)
class EngineSettings:
    """How a worker runs the model: its device, precision, parallelism and KV pools."""

    device: str = setting("auto", one_of("auto", "cpu", "cuda", "mlx"), "auto, cpu, cuda or mlx")
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "float32, bfloat16, float16, or auto for the checkpoint's",
    )
    quantization: str | None = setting(
        None,
        one_of("fp8", "q8_0", "q4_0"),
        "quantize 16-bit weights at load: q8_0, q4_0, or on CUDA fp8 (default: not at all)",
    )
    kv_cache_dtype: str = setting(
        "auto",
        one_of("auto", "int8", "fp8_e4m3"),
        "how keys and values are stored: auto to follow --dtype, int8, or on CUDA fp8_e4m3",
    )
    cpu_kernels: str = setting(
        "auto",
        one_of("auto", *INSTRUCTION_SET_NAMES, "torch"),
        f"{', '.join(INSTRUCTION_SET_NAMES)}, torch, or auto for the best that runs here",
    )
    threads: int | None = setting(
        None, number(int, 1, 1024), "CPU threads of a rank (default: the cores that others leave)"
    )
    page_size: int = setting(16, number(int, 1, 4096), "tokens in a KV page")
    max_total_tokens: int | None = setting(
        None, COUNT, "tokens in a worker's KV pool (default: from free memory)"
    )
    mem_fraction_static: float = setting(
        0.85, number(float, 0.01, 1), "share of a GPU for the weights and pools of its workers"
    )
    chunked_prefill_size: int | None = setting(
        None, COUNT, "a fixed number of prompt tokens per step (default: what fits --itl-target)"
    )
    max_running_requests: int = setting(128, COUNT, "requests that may hold pages on a worker")
    pp_size: int = setting(1, number(int, 1, 256), "pipeline stages of a worker")
    tp_size: int = setting(1, number(int, 1, 256), "ranks that share each stage's layers")
    ep_size: int = setting(
        1, number(int, 1, 256), "how many groups of a stage's --tp-size ranks divide the experts"
    )
    pp_layer_partition: str | None = setting(
        None, str, "layers of each stage, as in 14,16 (default: even)"
    )
    enable_hisparse: bool = switch_setting(
        "decode keeps KV in host memory, and attends to its top k"
    )
    hisparse_top_k: int | None = setting(
        None, COUNT, "tokens that a step attends to (default: the model's own, or 2048)"
    )
    hisparse_device_buffer_size: int | None = setting(
        None, COUNT, "tokens in a request's hot buffer (default: twice the top k)"
    )
    hisparse_host_tokens: int | None = setting(
        None, COUNT, "tokens in the host pool (default: from free memory)"
    )
    swa_full_tokens_ratio: float = setting(
        0.25, number(float, 0.01, 1), "size of the sliding-window pool, as a share of the KV pool"
    )
    max_mamba_cache_size: int | None = setting(
        None, COUNT, "states in the pool of recurrent layers (default: from the KV pool's size)"
    )
    host_cache_tokens: int | None = setting(
        None, number(int, 0), "tokens in a worker's host tier of the prefix cache (default: none)"
    )
    storage_cache: str | None = setting(
        None, folder_or_url, "a third tier, which workers share: a folder, or mooncake://HOST:PORT"
    )
    storage_cache_gb: float = setting(
        10.0, number(float, 1e-6), "the most that a folder given to --storage-cache may hold"
    )
    overlap_schedule: str = setting(
        "auto",
        one_of("auto", "on", "off"),
        "prepare the next batch while one runs: on, off, or auto for on with CUDA or MLX",
    )
    disable_cuda_graph: bool = switch_setting("launch each kernel of a decode step on its own")
    speculative_algorithm: str = setting(
        "auto",
        one_of("auto", "off", "ngram", "standalone"),
        "what drafts tokens: ngram, standalone (a draft model), off, or auto for ngram if it works",
    )
    speculative_num_draft_tokens: int = setting(
        7, number(int, 1, 32), "the most draft tokens that a step verifies for one request"
    )
    speculative_draft_model_path: str | None = setting(
        None, os.path.expanduser, "a small model with the same tokenizer, which drafts tokens"
    )

    @property
    def num_ranks(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def may_use_cuda(self) -> bool:
        return self.device in ("auto", "cuda")

    def chunk_size(self, device: str) -> int:
        """The most prompt tokens that one step computes."""
        return self.chunked_prefill_size or {"cpu": 256, "cuda": 4096, "mlx": 2048}[device]


@dataclass(frozen=True)
class LatencyTargets:
    """The latencies that routers and workers aim for. A request that meets both is *good*."""

    ttft_target_s: float | None = setting(
        None, number(float, 1e-3, 3600), "seconds to the first token (default: from step costs)"
    )
    itl_target_s: float | None = setting(
        None,
        number(float, 1e-3, 3600),
        "longest gap between a stream's tokens, in seconds (default: from step costs)",
    )


@dataclass(frozen=True)
class WorkerSettings:
    """How a worker queues requests, transfers KV (a handoff) and publishes KV events."""

    transfer_backend: str = setting(
        "auto",
        backend_name,
        "shm, tcp, mooncake, nixl, mori, ascend, fake, a plug-in, or auto for each pair's best",
    )
    trusted_network: bool = switch_setting(
        "let KV, ranks' tensors and Ray's messages cross the network unencrypted, and auto use "
        "mooncake and nixl, which do not authenticate"
    )
    disaggregation_ib_device: str | None = setting(
        None, str, "RDMA devices for mooncake, nixl and mori, as in mlx5_0,mlx5_1 (default: all)"
    )
    kv_checksums: str = setting("on", one_of("on", "off"), "check received pages: on or off")
    max_local_prefill_tokens: int | None = setting(
        None,
        number(int, 0),
        "decode computes just the prompts with up to this many uncached tokens (default: the "
        "router chooses by predicted times)",
    )
    advertise_host: str | None = setting(
        None, str, "address at which other workers reach this one (default: where it listens)"
    )
    max_queued_requests: int = setting(1024, COUNT, "requests that may wait on a worker")
    handoff_timeout_s: float = setting(
        60.0, number(float, 2), "seconds that a handoff waits for a live peer's next step"
    )
    transfer_timeout_s: float = setting(
        30.0, number(float, 1), "seconds that the bytes of one chunk may take to move"
    )
    kv_events_config: KVEventsConfig | None = setting(  # noqa: RUF009
        None, KVEventsConfig.parse, "SGLang's JSON for the KV event stream (default: on free ports)"
    )
    enable_fault_injection: bool = switch_setting(
        "let callers arm fault points; never in production"
    )

    def local_prefill_limit(self, device: str) -> int:
        """The uncached prompt tokens that a decode worker computes without being asked to.

        At the default, computing them takes about as long as a handoff would.
        """
        given = self.max_local_prefill_tokens
        return {"cpu": 32, "cuda": 256, "mlx": 32}[device] if given is None else given


@dataclass(frozen=True)
class ListenSettings:
    """Where a server listens, and how long it drains before it exits."""

    host: str = setting(LOOPBACK, str, "address to listen on")
    port: int = setting(0, PORT, "port to listen on; 0 lets the system pick")
    drain_timeout_s: float = setting(
        30.0, number(float, 0), "seconds that running requests get after SIGTERM or Ctrl-C"
    )


@dataclass(frozen=True)
class HttpSettings(ListenSettings):
    """`ListenSettings` with the router's default port."""

    port: int = setting(8000, PORT, "port of the OpenAI API")


@dataclass(frozen=True)
class RouterSettings:
    """How the router picks workers, fails over and admits clients."""

    served_model_name: str | None = setting(None, str, "the model's name in the API")
    reasoning_parser: str = setting(
        "auto",
        one_of(*REASONING_PARSER_NAMES),
        f"how the model marks its thoughts: {', '.join(REASONING_PARSER_NAMES)}",
    )
    tool_call_parser: str = setting(
        "auto",
        one_of(*TOOL_CALL_PARSER_NAMES),
        f"how the model writes tool calls: {', '.join(TOOL_CALL_PARSER_NAMES)}",
    )
    chat_template: str | None = setting(
        None, os.path.expanduser, "a file with a Jinja chat template, in place of the model's own"
    )
    policy: str = setting("kv_aware", one_of(*POLICY_NAMES), ", ".join(POLICY_NAMES))
    max_concurrent_requests: int = setting(4096, COUNT, "requests in the router; past this, 429")
    hang_timeout_s: float = setting(
        3.0, number(float, 0.5), "seconds of silence, or of a stuck step, that make a worker hung"
    )
    failover_timeout_s: float = setting(
        60.0, number(float, 0), "seconds that a request waits for a decode worker to come back"
    )
    api_key: str | None = secret_setting("KVRELAY_API_KEY", "key of the OpenAI API")
    api_keys_file: str | None = setting(
        None, os.path.expanduser, "YAML with each team's key and limits; read again when it changes"
    )
    admin_key: str | None = secret_setting(
        "KVRELAY_ADMIN_KEY", "key of the admin routes; without one, only this host may call them"
    )
    worker_api_key: str | None = secret_setting(
        "KVRELAY_WORKER_API_KEY", "key of the vLLM, SGLang and llama.cpp servers that are workers"
    )
    worker_api_key_file: str | None = setting(
        None, os.path.expanduser, "a file with that key; read again when a server refuses the key"
    )
    ssl_certfile: str | None = setting(
        None, os.path.expanduser, "serve HTTPS with this PEM certificate chain"
    )
    ssl_keyfile: str | None = setting(
        None, os.path.expanduser, "its private key, unless that is in the same file"
    )
    allow_plaintext: bool = switch_setting("listen beyond loopback without TLS, as behind a proxy")
    allowed_hosts: Sequence[str] = list_setting(
        allowed_host, "Host headers to answer on loopback with no API key, besides loopback's names"
    )
    allowed_origins: Sequence[str] = list_setting(
        allowed_origin, "web pages that may call the model routes, as in https://chat.example.com"
    )
    log_requests: bool = switch_setting(
        "log each request's id, status, tokens and times; never its text"
    )
    otlp_traces_endpoint: str | None = setting(
        None, str, "send spans to this OTLP/HTTP collector, as in localhost:4318"
    )


@dataclass(frozen=True)
class AccessSettings:
    """The secrets and the security switches that routers and workers share."""

    cluster_secret: str | None = secret_setting(
        "KVRELAY_CLUSTER_SECRET",
        "authenticates routers and workers; generated if they share one machine",
        16,
    )
    metrics_key: str | None = secret_setting("KVRELAY_METRICS_KEY", "key of /metrics alone")
    allow_insecure: bool = switch_setting(
        "listen beyond loopback without keys or TLS, or use a Ray that has no token"
    )
    secret_is_generated: bool = False  # The operator gave no --cluster-secret.

    def with_secret(self, generate: Callable[[], str]) -> Self:
        """Return these settings with a cluster secret, from `generate` if none was given.

        Every program calls this before it opens a socket, so that a secret always exists.
        """
        if self.cluster_secret:
            return self
        return replace(self, cluster_secret=generate(), secret_is_generated=True)

    @property
    def secret_is_given(self) -> bool:
        return bool(self.cluster_secret) and not self.secret_is_generated


@dataclass(frozen=True)
class ProbeSettings:
    """A worker's own HTTP port, for health probes and metrics."""

    metrics_port: int | None = setting(
        None, PORT, "serve /health, /ready and /metrics on this port"
    )


@dataclass(frozen=True)
class ClusterSettings:
    """How `kvrelay serve` spreads workers and routers over Ray."""

    multi_node: bool = switch_setting(
        "also use Ray's nodes on other hosts; workers then listen on their nodes' addresses"
    )
    routers: int | None = setting(
        None, number(int, 1, 64), "run this many routers as actors (default: one, in this process)"
    )
    cpus_per_rank: float | None = setting(
        None,
        number(float, 0),
        "what a rank asks of an existing Ray (default: --threads, or up to 1)",
    )


@dataclass(frozen=True)
class AutoscaleSettings:
    """Whether `kvrelay serve` sizes the cluster to its load, and within which bounds."""

    autoscale: bool = switch_setting(
        "switch workers' roles, and add and remove workers, to meet the latency targets"
    )
    min_workers: int | None = setting(
        None, number(int, 1, 1024), "fewest workers under --autoscale (default: 1)"
    )
    max_workers: int | None = setting(
        None, number(int, 1, 1024), "most workers under --autoscale (default: as many as at start)"
    )


@dataclass(frozen=True)
class ColocatedRanks:
    """How many ranks, this one included, share this rank's host and its GPU.

    A rank divides the cores and the free memory by these numbers when it sizes its threads and
    pools.
    """

    on_host: int = 1
    on_gpu: int = 1


NO_COLOCATION = ColocatedRanks()


@dataclass(frozen=True)
class WorkerPlan:
    """All the settings that are needed to start one worker."""

    role: str
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    worker: WorkerSettings = WorkerSettings()
    listen: ListenSettings = ListenSettings()
    colocated_ranks: ColocatedRanks = NO_COLOCATION
    access: AccessSettings = AccessSettings()
    probes: ProbeSettings = ProbeSettings()
    spans_nodes: bool = False  # The worker's ranks may run on several machines.
    targets: LatencyTargets = LatencyTargets()


@dataclass(frozen=True)
class RouterPlan:
    """All the settings that are needed to start one router."""

    model: ModelSettings
    http: HttpSettings = HttpSettings()
    router: RouterSettings = RouterSettings()
    access: AccessSettings = AccessSettings()
    targets: LatencyTargets = LatencyTargets()
