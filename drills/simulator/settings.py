"""What to simulate: the size of a cluster, and the flags that it runs with."""

from dataclasses import dataclass, field

from kvrelay.common.config.settings import EngineSettings, LatencyTargets, WorkerSettings


@dataclass(frozen=True)
class SimulatedCluster:
    """The size of a cluster to simulate. The field names are keys of the `--json` output."""

    policy: str  # The routing policy.
    workers: int  # Prefill workers. With 0, the decode workers compute every prompt.
    blocks: int  # The size of each prefill worker's cache, in the trace's 512-token blocks.
    decode_workers: int = 0  # With 0, a request ends when its prefill does.
    decode_blocks: int = 0


@dataclass(frozen=True)
class SimulatedAutoscaling:
    """The bounds of `--autoscale`, and how long its changes take."""

    min_workers: int
    max_workers: int
    startup_s: float = 60.0  # From the decision to add a worker until the worker serves.
    switch_s: float = 2.0  # For how long a worker that switches its role serves nothing.


@dataclass(frozen=True)
class SimulationSettings:
    """The flags of the simulated cluster, named as those of `kvrelay serve`, and of the replay."""

    targets: LatencyTargets = field(default_factory=LatencyTargets)
    chunked_prefill_size: int | None = None
    max_local_prefill_tokens: int | None = None
    max_running_requests: int = EngineSettings.max_running_requests
    autoscaling: SimulatedAutoscaling | None = None
    shared_cores: bool = False  # The workers that are computing divide one machine's cores.
    speed: float = 1.0  # Requests arrive this many times as fast as they were recorded.
    seed: int = 0  # For the routing policies that use chance.

    def chunk_size(self, device: str) -> int:
        return EngineSettings(chunked_prefill_size=self.chunked_prefill_size).chunk_size(device)

    def local_prefill_limit(self, device: str) -> int:
        settings = WorkerSettings(max_local_prefill_tokens=self.max_local_prefill_tokens)
        return settings.local_prefill_limit(device)
