"""A scheduler and a runner, stepped together."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.cache.layout import CacheGroup, PageMemory
from kvrelay.common.pulse import Pulse
from kvrelay.engine.batch import Batch
from kvrelay.engine.grammar import Grammars
from kvrelay.engine.runner import Runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.step import Swaps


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
    groups: tuple[CacheGroup, ...]  # Of the whole model. Side groups come last.
    files_revision: str = ""  # Names the weights in the keys of stored pages.

    @property
    def identity(self) -> tuple[str, str, str, tuple[CacheGroup, ...]]:
        """What two workers must share to hand KV over."""
        return self.model, self.weights_revision, self.dtype, self.groups


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    memory: PageMemory
    info: EngineInfo
    pulse: Pulse = field(default_factory=Pulse)  # The runner beats it as it goes.
    swaps: Callable[[], Swaps] = Swaps  # HiSparse's totals on this rank.
    grammars: Grammars | None = None
    storage_failures: Callable[[], int] = int  # On this rank.
    # For the overlapped loop: gets the next batch's inputs ready. The runner launches it next.
    prepare: Callable[[Batch], None] | None = None
    _launched: deque[Batch] = field(default_factory=deque)

    def run_batch(self, reclaim: Callable[[], bool] = lambda: False) -> Batch | None:
        """Launches a batch, or completes one, or both. Returns the entries that it completed.

        None means that nothing can happen until a later stage finishes or a request starts.
        """
        if self.prepare:
            return self._run_overlapped(self.prepare, reclaim)
        if (completed := self._complete()) is not None:
            return completed
        if len(self._launched) == self.scheduler.num_stages:
            return None
        if not (batch := self.scheduler.next_batch(reclaim)):
            return None
        self._launched.append(batch)
        self.runner.launch(batch)
        return self._complete() or []

    def _run_overlapped(
        self, prepare: Callable[[Batch], None], reclaim: Callable[[], bool]
    ) -> Batch | None:
        """Returns with the next batch running, so the caller's own work overlaps that too."""
        if batch := self.scheduler.next_batch(reclaim, ahead=True):
            prepare(batch)
        completed = self._complete()
        if all(entry.is_void for entry in batch):
            return completed
        self._launched.append(batch)
        self.runner.launch(batch)
        return completed or []

    def _complete(self) -> Batch | None:
        if not self._launched or (sampled := self.runner.collect()) is None:
            return None
        return self.scheduler.complete(self._launched.popleft(), sampled)
