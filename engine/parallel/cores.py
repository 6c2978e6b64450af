"""Divides a machine's cores among the ranks that are computing now."""

import contextlib
import logging
import os
import sys
import threading
from ctypes import c_int64, c_void_p
from pathlib import Path

from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.common.machine import usable_cores
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.parallel.busy_ranks import BusyRanks, roster_path

logger = logging.getLogger(__name__)


class CoreShare:
    """A rank whose threads never change."""

    def claim(self) -> None:
        """Before each layer, on its thread. The rank counts as computing until `release`."""

    def release(self) -> None:
        """Before the rank sleeps, and not between two steps."""


class DynamicCoreShare(CoreShare):
    def __init__(
        self,
        kernels: CpuKernels,
        roster: BusyRanks,
        num_cores: int,
        *,
        num_ranks: int,
        num_in_step: int,
        layout: list[list[int]],
    ) -> None:
        """Of the machine's `num_ranks`, `num_in_step` run each layer together with this one.

        `layout` has the CPUs of each of the `num_cores`, or nothing if threads may run anywhere.
        """
        self._kernels = kernels
        self._use = kernels.library.kv_use_threads
        self._use.restype, self._use.argtypes = None, [c_void_p, c_int64, c_void_p]
        self._current_cpu = kernels.library.kv_current_cpu
        self._current_cpu.restype, self._current_cpu.argtypes = c_int64, []
        self._roster: BusyRanks | None = roster
        self._num_cores, self._num_in_step, self._layout = num_cores, num_in_step, layout
        self._core_of = {cpu: core for core, cpus in enumerate(layout) for cpu in cpus}
        self._fixed_share = max(num_cores // num_ranks, 1)
        self._lock = threading.Lock()  # An overlapped loop computes on another thread.
        self._place = 0
        self._pinned: list[int] = []
        self.num_threads = 0
        self._resize(num_cores)  # Starts the threads.
        self._resize(self._fixed_share)

    def claim(self) -> None:
        with self._lock:
            if not self._roster:
                return
            try:
                self._roster.enter()
                before, after = self._roster.others()
            except OSError as error:
                self._give_up(error)
                return
            # A tensor-parallel rank may be a moment late for the first layer, but it will come.
            if (computing := before + 1 + after) >= self._num_in_step:
                self._place = before
            self._resize(max(self._num_cores // max(computing, self._num_in_step), 1))
            if self._layout and self.num_threads > 1:
                self._pin()

    def release(self) -> None:
        with self._lock:
            if not self._roster:
                return
            # The output head of a pipeline runs without a claim.
            self._resize(min(self.num_threads, self._fixed_share))
            try:
                self._roster.leave()
            except OSError as error:
                self._give_up(error)

    def _resize(self, num_threads: int) -> None:
        if num_threads != self.num_threads:
            self.num_threads = num_threads
            self._use(self._kernels.threads, num_threads, None)

    def _pin(self) -> None:
        """Leaves a core of the slice to the caller, which if pinned would pin its new threads."""
        first = min(self._place * self.num_threads, self._num_cores - self.num_threads)
        cores = list(range(first, first + self.num_threads))
        own = self._core_of.get(self._current_cpu(), first)
        cores.remove(own if own in cores else first)
        if cores != self._pinned:
            self._pinned = cores
            cpus = (c_int64 * len(cores))(*(self._layout[core][0] for core in cores))
            self._use(self._kernels.threads, self.num_threads, cpus)

    def _give_up(self, error: OSError) -> None:
        _warn_of_fixed_share(error)
        if self._roster:
            with contextlib.suppress(OSError):
                self._roster.leave()
        self._roster = None
        self._resize(self._fixed_share)


def share_cores(
    kernels: Kernels, settings: EngineSettings, colocated_ranks: ColocatedRanks
) -> CoreShare:
    """`kernels` come with the rank's fixed share of threads, and keep it where sharing is off."""
    if settings.threads or not isinstance(kernels, CpuKernels):
        return CoreShare()
    try:
        roster = BusyRanks(roster_path())
    except OSError as error:
        _warn_of_fixed_share(error)
        return CoreShare()
    num_cores, layout = usable_cores(), physical_cores()
    # Under a quota, other containers run on these cores too, and nothing says on which.
    pins = len(layout) == num_cores >= colocated_ranks.on_host
    logger.info("sharing %d core(s) with the ranks that compute at the same time", num_cores)
    return DynamicCoreShare(
        kernels,
        roster,
        num_cores,
        num_ranks=colocated_ranks.on_host,
        num_in_step=min(settings.tp_size, colocated_ranks.on_host),
        layout=layout if pins else [],
    )


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """The CPUs that this process may use, by core. Nothing if the system does not say."""
    cores: dict[str, list[int]] = {}
    if sys.platform == "linux":
        for cpu in sorted(os.sched_getaffinity(0)):
            siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            try:
                cores.setdefault(siblings.read_text(), []).append(cpu)
            except OSError:
                return []
    return list(cores.values())


def _warn_of_fixed_share(error: OSError) -> None:
    logger.warning(
        "keeping a fixed share of the cores, even while other ranks are idle, because %s. "
        "Set XDG_CACHE_HOME to a local folder.",
        error,
    )
