"""A scheduler and a runner, stepped together."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.cache.layout import PageMemory
from kvrelay.common.pulse import Pulse
from kvrelay.engine.batch import Batch
from kvrelay.engine.runner import Runner
from kvrelay.engine.scheduler import Scheduler


@dataclass(frozen=True)
class EngineInfo:
    """What loading settled on."""

    model: str  # The configuration's fingerprint.
    weights_revision: str
    vocab_size: int
    context_length: int
    device: str
    dtype: str
    kernels: str


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    memory: PageMemory
    info: EngineInfo
    pulse: Pulse = field(default_factory=Pulse)  # The runner beats it as it goes.

    def run_batch(self, reclaim: Callable[[], bool] = lambda: False) -> Batch:
        """Runs one batch of the started requests. It is empty if none of them can run."""
        batch = self.scheduler.next_batch(reclaim)
        if batch:
            self.scheduler.complete(batch, self.runner.forward(batch))
        return batch
