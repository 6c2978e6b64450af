"""A scheduler and a runner, stepped together."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.cache.layout import KVCacheSpec, PageMemory
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.runner.base import ModelRunner
from kvrelay.engine.scheduler.batch import Batch
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.engine.step import SwapStats
from kvrelay.engine.structured_output.matcher import GrammarManager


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
    groups: tuple[KVCacheSpec, ...]  # Of the whole model. Side groups come last.
    files_revision: str = ""  # Names the weights in the keys of stored pages.

    @property
    def identity(self) -> tuple[str, str, str, tuple[KVCacheSpec, ...]]:
        """What two workers must share to hand KV over."""
        return self.model, self.weights_revision, self.dtype, self.groups


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: ModelRunner
    memory: PageMemory
    info: EngineInfo
    watchdog: Watchdog = field(default_factory=Watchdog)  # The runner beats it as it goes.
    swaps: Callable[[], SwapStats] = SwapStats  # HiSparse's totals on this rank.
    grammars: GrammarManager | None = None
    storage_failures: Callable[[], int] = int  # On this rank.
    overlapped: bool = False  # Whether a batch is launched before the one ahead of it completes.
    _launched: deque[Batch] = field(default_factory=deque)

    def run_batch(self, reclaim: Callable[[], bool] = lambda: False) -> Batch | None:
        """Launches a batch, or completes one, or both. Returns the entries that it completed.

        None means that nothing can happen until a later stage finishes or a request starts.
        """
        if self.overlapped:
            return self._run_overlapped(reclaim)
        if (completed := self._complete()) is not None:
            return completed
        if len(self._launched) == self.scheduler.num_stages:
            return None
        if not (batch := self.scheduler.next_batch(reclaim)):
            return None
        self._launched.append(batch)
        self.runner.launch(batch)
        return self._complete() or []

    def _run_overlapped(self, reclaim: Callable[[], bool]) -> Batch | None:
        """Returns with the next batch running, so the caller's own work overlaps that too."""
        has_earlier_batch = bool(self._launched)
        if batch := self.scheduler.next_batch(reclaim, ahead=True):
            self._launched.append(batch)
            self.runner.launch(batch)
        if has_earlier_batch:
            return self._complete()
        return [] if batch else None

    def _complete(self) -> Batch | None:
        if not self._launched or (sampled := self.runner.collect()) is None:
            return None
        return self.scheduler.complete(self._launched.popleft(), sampled)
