"""Every setting, declared once. `flags.py` turns the fields into command-line flags."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self

from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.net.hosts_and_origins import allowed_host, allowed_origin

LOOPBACK = "127.0.0.1"
BACKEND_NAMES = ("shm", "tcp", "mooncake", "nixl", "fake")
BACKEND_ENTRY_POINTS = "kvrelay.transfer_backends"
POLICY_NAMES = ("kv_aware", "round_robin", "random", "power_of_two")


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Any:
    """A parser of numbers from `low` to `high`."""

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
    """A parser that takes only these words."""

    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def backend_name(text: str) -> str:
    if text != "auto" and text not in BACKEND_NAMES:
        plug_ins = sorted(entry_points(group=BACKEND_ENTRY_POINTS).names)
        if text not in plug_ins:
            raise ValueError(
                f"{text} is not one of {', '.join(['auto', *BACKEND_NAMES, *plug_ins])}"
            )
    return text


def folder_or_url(text: str) -> str:
    """A folder is made absolute, since workers may start in another."""
    if not text.strip():
        raise ValueError("it must name a folder or a URL")
    return text if "://" in text or text.startswith("~") else str(Path(text).absolute())


def setting(default: Any, parse: Callable[[str], Any], text: str) -> Any:
    """A dataclass field that is also a flag. `_s` at the end of its name stays off the flag."""
    return field(default=default, metadata={"parse": parse, "help": text})


def key(variable: str, text: str, least: int = 1) -> Any:
    """A flag that may also come from the environment, and that no message or repr shows."""

    def parse(given: str) -> str:
        if len(given) < least or not given.isprintable() or given != given.strip():
            raise ValueError(f"it must have {least} or more characters, and no blank at its ends")
        return given

    metadata = {"parse": parse, "help": f"{text} (default: ${variable})", "variable": variable}
    return field(default=None, repr=False, metadata=metadata)


def several(parse: Callable[[str], Any], text: str) -> Any:
    """A flag that takes one or more values, and may be repeated. In a config file it is a list."""
    return field(default=(), metadata={"parse": parse, "help": text, "several": True})


def switch(text: str) -> Any:
    """A flag that takes no value."""
    return field(default=False, metadata={"help": text})


COUNT = number(int, 1)
PORT = number(int, 0, 65535)


@dataclass(frozen=True)
class ModelSettings:
    model: str
    revision: str | None = setting(None, str, "branch, tag or commit of a hub model")
    context_length: int | None = setting(
        None, number(int, 2), "most tokens of prompt plus output (default: the model's)"
    )


@dataclass(frozen=True)
class EngineSettings:
    device: str = setting("auto", one_of("auto", "cpu", "cuda"), "auto, cpu or cuda")
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "float32, bfloat16, float16, or auto for the checkpoint's",
    )
    quantization: str | None = setting(
        None,
        one_of("fp8", "q8_0", "q4_0"),
        "on CUDA, quantize the layers' weights at load: fp8, q8_0 or q4_0 (default: not at all)",
    )
    kv_cache_dtype: str = setting(
        "auto",
        one_of("auto", "fp8_e4m3"),
        "how keys and values are stored: auto to follow --dtype, or on CUDA fp8_e4m3",
    )
    cpu_kernels: str = setting(
        "auto",
        one_of("auto", "avx512bf16", "avx512", "avx2", "portable", "torch"),
        "avx512bf16, avx512, avx2, portable, torch, or auto for the best that runs here",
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
        None, COUNT, "prompt tokens per step (default: 256 on CPU, 4096 on CUDA)"
    )
    max_running_requests: int = setting(128, COUNT, "requests that may hold pages on a worker")
    pp_size: int = setting(1, number(int, 1, 256), "pipeline stages of a worker")
    tp_size: int = setting(1, number(int, 1, 256), "ranks that share each stage's layers")
    pp_layer_partition: str | None = setting(
        None, str, "layers of each stage, as in 14,16 (default: even)"
    )
    enable_hisparse: bool = switch("decode keeps KV in host memory, and attends to its top k")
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
        0.25, number(float, 0.01, 1), "tokens in the pool of window layers, for each of the KV pool"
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
        "prepare the next batch while one runs: on, off, or auto for on with CUDA",
    )
    disable_cuda_graph: bool = switch("launch each kernel of a decode step on its own")

    @property
    def num_ranks(self) -> int:
        return self.pp_size * self.tp_size

    def chunk_size(self, device: str) -> int:
        return self.chunked_prefill_size or {"cpu": 256, "cuda": 4096}[device]


@dataclass(frozen=True)
class WorkerSettings:
    transfer_backend: str = setting(
        "auto",
        backend_name,
        "shm, tcp, mooncake, nixl, fake, a plug-in, or auto for the best of each pair",
    )
    trusted_network: bool = switch(
        "let KV, ranks' tensors and Ray's messages cross the network in clear, and auto use "
        "mooncake and nixl, which check no caller"
    )
    disaggregation_ib_device: str | None = setting(
        None, str, "RDMA devices for mooncake and nixl, as in mlx5_0,mlx5_1 (default: all)"
    )
    kv_checksums: str = setting("on", one_of("on", "off"), "check received pages: on or off")
    max_local_prefill_tokens: int | None = setting(
        None,
        number(int, 0),
        "decode computes up to this many missing tokens itself (default: 32 on CPU, 256 on CUDA)",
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
    enable_fault_injection: bool = switch("let callers arm fault points; never in production")

    def local_prefill_limit(self, device: str) -> int:
        """Up to the default, a local prefill stalls the streams for about a step or two."""
        given = self.max_local_prefill_tokens
        return {"cpu": 32, "cuda": 256}[device] if given is None else given


@dataclass(frozen=True)
class ListenSettings:
    host: str = setting(LOOPBACK, str, "address to listen on")
    port: int = setting(0, PORT, "port to listen on; 0 lets the system pick")
    drain_timeout_s: float = setting(
        30.0, number(float, 0), "seconds that requests in hand get after SIGTERM or Ctrl-C"
    )


@dataclass(frozen=True)
class HttpSettings(ListenSettings):
    port: int = setting(8000, PORT, "port of the OpenAI API")


@dataclass(frozen=True)
class RouterSettings:
    served_model_name: str | None = setting(None, str, "the model's name in the API")
    policy: str = setting("kv_aware", one_of(*POLICY_NAMES), ", ".join(POLICY_NAMES))
    max_concurrent_requests: int = setting(4096, COUNT, "requests in the router; past this, 429")
    hang_timeout_s: float = setting(
        3.0, number(float, 0.5), "seconds of silence, or of a stuck step, that make a worker hung"
    )
    failover_timeout_s: float = setting(
        60.0, number(float, 0), "seconds that a request waits for a decode worker to come back"
    )
    api_key: str | None = key("KVRELAY_API_KEY", "key of the OpenAI API")
    admin_key: str | None = key("KVRELAY_ADMIN_KEY", "key of the admin routes; else loopback only")
    ssl_certfile: str | None = setting(None, str, "serve HTTPS with this PEM certificate chain")
    ssl_keyfile: str | None = setting(None, str, "its private key, unless that is in the same file")
    allow_plaintext: bool = switch("listen beyond loopback without TLS, as behind a proxy")
    allowed_hosts: Sequence[str] = several(
        allowed_host, "Host headers to answer on loopback with no API key, besides loopback's names"
    )
    allowed_origins: Sequence[str] = several(
        allowed_origin, "web pages that may call the model routes, as in https://chat.example.com"
    )
    log_requests: bool = switch("log each request's id, status, tokens and times; never its text")
    otlp_traces_endpoint: str | None = setting(
        None, str, "send spans to this OTLP/HTTP collector, as in localhost:4318"
    )


@dataclass(frozen=True)
class AccessSettings:
    cluster_secret: str | None = key(
        "KVRELAY_CLUSTER_SECRET", "shared by routers and workers; one machine makes its own", 16
    )
    metrics_key: str | None = key("KVRELAY_METRICS_KEY", "key of /metrics alone")
    allow_insecure: bool = switch(
        "listen beyond loopback without keys or TLS, or use a Ray that has no token"
    )
    secret_is_generated: bool = False  # The operator gave no --cluster-secret.

    def with_secret(self, generate: Callable[[], str]) -> Self:
        """Every program calls this before it opens a socket, so that a secret always exists."""
        if self.cluster_secret:
            return self
        return replace(self, cluster_secret=generate(), secret_is_generated=True)

    @property
    def secret_is_given(self) -> bool:
        return bool(self.cluster_secret) and not self.secret_is_generated


@dataclass(frozen=True)
class ProbeSettings:
    metrics_port: int | None = setting(
        None, PORT, "serve /health, /ready and /metrics on this port"
    )


@dataclass(frozen=True)
class ClusterSettings:
    multi_node: bool = switch(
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
class ColocatedRanks:
    """How many ranks, this one included, share a machine's cores and memory, and one GPU."""

    on_host: int = 1
    on_gpu: int = 1


NO_COLOCATION = ColocatedRanks()


@dataclass(frozen=True)
class WorkerPlan:
    """All that is needed to start one worker."""

    role: str
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    worker: WorkerSettings = WorkerSettings()
    listen: ListenSettings = ListenSettings()
    colocated_ranks: ColocatedRanks = NO_COLOCATION
    access: AccessSettings = AccessSettings()
    probes: ProbeSettings = ProbeSettings()
    spans_nodes: bool = False  # Its ranks may run on several machines.


@dataclass(frozen=True)
class RouterPlan:
    """All that is needed to start one router."""

    model: ModelSettings
    http: HttpSettings = HttpSettings()
    router: RouterSettings = RouterSettings()
    access: AccessSettings = AccessSettings()
