"""The engine: a scheduler and a model runner, and the loop that steps them together.

A *step* is one run of the model on one batch. In the *overlapped* loop (--overlap-schedule), the
next step is launched before the previous one has completed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.cache.layout import KVCacheSpec, PageMemory
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.runner.base import ModelRunner
from kvrelay.engine.scheduler.batch import Batch
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.engine.step import SwapStats
from kvrelay.engine.structured_output.manager import GrammarManager


@dataclass(frozen=True)
class EngineInfo:
    """The facts about a loaded model that a worker reports, and compares with its peers."""

    model: str  # A fingerprint of the model's configuration.
    weights_revision: str  # A digest of the weights as loaded.
    vocab_size: int
    context_length: int
    device: str
    dtype: str
    kernels: str
    # The whole model's cache groups, which are sets of layers that share a KV pool. The
    # sliding-window and recurrent groups come last.
    groups: tuple[KVCacheSpec, ...]
    files_revision: str = ""  # A digest of the weight files, for the storage tier's keys.
    quantization: str | None = None  # Of the weights: --quantization, or else the checkpoint's.

    @property
    def identity(self) -> tuple[str, str, str | None, str, tuple[KVCacheSpec, ...]]:
        """The values that must be equal on two workers for one to transfer KV to the other."""
        return self.model, self.weights_revision, self.quantization, self.dtype, self.groups


@dataclass(frozen=True)
class Engine:
    """One worker's scheduler and model runner, on its first rank. `factory.py` builds one.

    The prefill or decode loop of the worker adds requests to `scheduler`, and calls `run_batch`.
    """

    scheduler: Scheduler
    runner: ModelRunner
    memory: PageMemory  # This rank's pool of the first cache group.
    info: EngineInfo
    # Detects a hang, from the heartbeats that the runner sends.
    watchdog: Watchdog = field(default_factory=Watchdog)
    # Returns the bytes of KV that HiSparse found on this rank's device, and swapped in to it.
    swap_stats: Callable[[], SwapStats] = SwapStats
    grammars: GrammarManager | None = None
    # Returns this rank's count of failed storage calls and damaged stored pages. `int()` is 0.
    storage_failures: Callable[[], int] = int
    overlapped: bool = False  # Whether a step is launched before the step ahead of it completes.

    def run_batch(self, reclaim: Callable[[], bool] = lambda: False) -> Batch | None:
        """Launches a step, or completes one, or both. Returns the completed step's requests.

        An empty batch means that there was progress, but no request has a result. None means that
        nothing can happen until a later pipeline stage finishes or a request starts. `reclaim` is
        called to free pages when they run out: see `Scheduler.schedule`.
        """
        if self.overlapped:
            return self._run_overlapped(reclaim)
        if (completed := self._complete()) is not None:
            return completed
        if len(self.scheduler.in_flight) == self.scheduler.num_stages:
            return None
        if not self._launch(reclaim, ahead=False):
            return None
        return self._complete() or []

    def _run_overlapped(self, reclaim: Callable[[], bool]) -> Batch | None:
        """Returns while the next step is running, so the caller's own work overlaps that step."""
        has_earlier_step = bool(self.scheduler.in_flight)
        has_launched = self._launch(reclaim, ahead=True)
        if has_earlier_step:
            return self._complete()
        return [] if has_launched else None

    def _launch(self, reclaim: Callable[[], bool], *, ahead: bool) -> bool:
        """Launches the next step. Returns False if there is nothing to compute."""
        if scheduled := self.scheduler.schedule(reclaim, ahead=ahead):
            self.runner.launch(scheduled)
            return True
        if slots := self.scheduler.pop_finished_slots():
            self.runner.release(slots)
        return False

    def _complete(self) -> Batch | None:
        """Completes the oldest step in flight.

        Returns None if no step is in flight, or if a later pipeline stage is still running it.
        """
        if not self.scheduler.in_flight or (output := self.runner.collect()) is None:
            return None
        return self.scheduler.update_from_output(output)
