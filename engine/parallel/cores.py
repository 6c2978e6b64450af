"""Divides a machine's CPU cores among the ranks that are computing right now.

A rank that computes alone uses every core, and gives cores back when other ranks start a step.

A *rank* is one process of a worker. To *pin* a thread is to set its CPU affinity. The *helper*
threads are those of the C++ thread pool, as opposed to the thread that calls a kernel.
"""

import contextlib
import logging
import os
import socket
import sys
import threading
import zlib
from pathlib import Path

from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.common.machine import usable_cores
from kvrelay.engine.kernels.base import Kernels
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.kernels.cpu.thread_pool import KernelThreadPool
from kvrelay.engine.parallel.busy_ranks import BusyRanks, busy_ranks_path

logger = logging.getLogger(__name__)


class CoreShare:
    """One rank's share of the cores. This base class keeps a fixed number of threads."""

    def start_computing(self) -> None:
        """Count the rank as computing, until `stop_computing`, and update its number of threads.

        Call it before each layer, on the thread that runs the layer.
        """

    def stop_computing(self) -> None:
        """Count the rank as idle. Call it before the rank sleeps, but not between two steps."""


class DynamicCoreShare(CoreShare):
    """Resizes the C++ kernels' thread pool to an equal share among the ranks that compute."""

    def __init__(
        self,
        thread_pool: KernelThreadPool,
        busy_ranks: BusyRanks,
        num_cores: int,
        *,
        num_ranks: int,
        num_in_step: int,
        layout: list[list[int]],
    ) -> None:
        """Start with the fixed share, which divides `num_cores` among the machine's `num_ranks`.

        `num_in_step` ranks, this one included, run each layer together under tensor parallelism.
        `layout` lists the CPUs of each core, or is empty if threads are not to be pinned.
        """
        self._thread_pool = thread_pool
        self._busy_ranks: BusyRanks | None = busy_ranks
        self._num_cores, self._num_in_step, self._layout = num_cores, num_in_step, layout
        self._core_of = {cpu: core for core, cpus in enumerate(layout) for cpu in cpus}
        self._fixed_share = max(num_cores // num_ranks, 1)
        self._lock = threading.Lock()  # Two threads may start and stop computing at the same time.
        self._busy_index = 0  # This rank's index among the busy ranks, which selects its cores.
        self._pinned: list[int] = []
        self.num_threads = 0
        self._resize(num_cores)  # Start every thread now, so that no later step has to.
        self._resize(self._fixed_share)

    def start_computing(self) -> None:
        with self._lock:
            if not self._busy_ranks:
                return
            try:
                self._busy_ranks.enter()
                before, after = self._busy_ranks.others()
            except OSError as error:
                self._fall_back_to_fixed_share(error)
                return
            # Leave room for this rank's tensor-parallel peers even if they have not started yet.
            if (computing := before + 1 + after) >= self._num_in_step:
                self._busy_index = before
            self._resize(max(self._num_cores // max(computing, self._num_in_step), 1))
            if self._layout and self.num_threads > 1:
                self._pin()

    def stop_computing(self) -> None:
        with self._lock:
            if not self._busy_ranks:
                return
            # Under pipeline parallelism the output head runs without a call to `start_computing`,
            # so shrink to at most the fixed share.
            self._resize(min(self.num_threads, self._fixed_share))
            try:
                self._busy_ranks.leave()
            except OSError as error:
                self._fall_back_to_fixed_share(error)

    def _resize(self, num_threads: int) -> None:
        if num_threads != self.num_threads:
            self.num_threads = num_threads
            self._thread_pool.resize(num_threads)

    def _pin(self) -> None:
        """Pin the helper threads to this rank's cores, leaving one core for the calling thread.

        The caller itself stays unpinned, because any thread that it starts would inherit the pin.
        """
        first = min(self._busy_index * self.num_threads, self._num_cores - self.num_threads)
        cores = list(range(first, first + self.num_threads))
        own = self._core_of.get(self._thread_pool.current_cpu(), first)
        cores.remove(own if own in cores else first)
        if cores != self._pinned:
            self._pinned = cores
            self._thread_pool.pin_helpers([self._layout[core][0] for core in cores])

    def _fall_back_to_fixed_share(self, error: OSError) -> None:
        _warn_of_fixed_share(error)
        if self._busy_ranks:
            with contextlib.suppress(OSError):
                self._busy_ranks.leave()
        self._busy_ranks = None
        self._resize(self._fixed_share)


def share_cores(
    kernels: Kernels, settings: EngineSettings, colocated_ranks: ColocatedRanks
) -> CoreShare:
    """Choose a rank's `CoreShare`.

    Sharing needs the C++ kernels, and is off with `--threads`. A rank that does not share keeps the
    threads that `kernels` were built with.
    """
    if settings.threads or not isinstance(kernels, CpuKernels):
        return CoreShare()
    try:
        busy_ranks = BusyRanks(busy_ranks_path())
    except OSError as error:
        _warn_of_fixed_share(error)
        return CoreShare()
    num_cores, layout = usable_cores(), physical_cores()
    # Do not pin under a CPU quota, where other containers use these cores too, or if there are more
    # ranks than cores.
    should_pin = len(layout) == num_cores >= colocated_ranks.on_host
    logger.info("sharing %d core(s) with the ranks that compute at the same time", num_cores)
    return DynamicCoreShare(
        kernels.thread_pool,
        busy_ranks,
        num_cores,
        num_ranks=colocated_ranks.on_host,
        num_in_step=min(settings.tp_size, colocated_ranks.on_host),
        layout=layout if should_pin else [],
    )


def shared_cores_id(settings: EngineSettings) -> str:
    """A name that is equal for workers that divide the same cores. Empty with `--threads`."""
    cores = str(physical_cores()).encode()
    return "" if settings.threads else f"{socket.gethostname()}:{zlib.crc32(cores):08x}"


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """List the CPUs that this process may use, by physical core. Empty if that is unknown."""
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
