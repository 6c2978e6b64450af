"""Ranks share a machine's cores. The other ranks are real processes."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from kvrelay.common.config.settings import ColocatedRanks, EngineSettings
from kvrelay.engine.kernels.cpu.build import INSTRUCTION_SETS, build, runnable_instruction_sets
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from kvrelay.engine.parallel import cores as module
from kvrelay.engine.parallel.busy_ranks import BusyRanks
from kvrelay.engine.parallel.cores import CoreShare, DynamicCoreShare, physical_cores, share_cores
from tests.support.needs import need_compiler

OTHER_RANK = """
import fcntl, os, pathlib, sys
from kvrelay.engine.parallel.busy_ranks import BusyRanks
busy_ranks = BusyRanks(pathlib.Path(sys.argv[1]))
for line in sys.stdin:
    print(eval(line), flush=True)
"""
CPUS = sorted(os.sched_getaffinity(0))


class Other:
    def __init__(self, process):
        self.process = process

    def do(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().strip()
        assert answer, "the other rank has died"
        return answer


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "busy_ranks_path", lambda: tmp_path / "busy_ranks")
    return tmp_path / "busy_ranks"


@pytest.fixture
def other(path):
    with contextlib.ExitStack() as stack:

        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, "-c", OTHER_RANK, path], **pipes)
            rank = Other(stack.enter_context(process))
            rank.do("busy_ranks.enter()")
            return rank

        yield start


@pytest.fixture
def kernels():
    need_compiler()
    name = runnable_instruction_sets()[0]
    return CpuKernels(name, build(INSTRUCTION_SETS[name][1]), 1)


def shared(kernels, path, num_cores, **changes):
    how = {"num_ranks": 2, "num_in_step": 1, "layout": [], **changes}
    return DynamicCoreShare(kernels.thread_pool, BusyRanks(path), num_cores, **how)


def threads_on_start(cores):
    cores.start_computing()
    return cores.num_threads


def with_helpers(make):
    """What `make` returns, and the ids of the threads that it started."""
    before = set(Path("/proc/self/task").iterdir())
    made = make()
    return made, sorted(int(task.name) for task in set(Path("/proc/self/task").iterdir()) - before)


def switches_once_asleep(helpers):
    """How often each has left a CPU, once that has stopped."""
    earlier, deadline_s = None, time.monotonic() + 60
    while time.monotonic() < deadline_s:
        texts = [Path(f"/proc/self/task/{helper}/status").read_text() for helper in helpers]
        counts = [[line for line in text.splitlines() if "ctxt" in line] for text in texts]
        if counts == earlier and all("(sleeping)" in text for text in texts):
            return counts
        earlier = counts
        time.sleep(0.02)
    raise AssertionError("a helper never sleeps")


def test_a_share_follows_the_ranks_that_compute_and_a_killed_ranks_comes_back(kernels, path, other):
    cores = shared(kernels, path, 6)
    assert threads_on_start(cores) == 6
    first = other()
    assert threads_on_start(cores) == 3
    second = other()
    assert threads_on_start(cores) == 2
    first.do("busy_ranks.leave()")
    assert threads_on_start(cores) == 3
    second.process.kill()
    second.process.wait(60)
    assert threads_on_start(cores) == 6
    assert path.stat().st_size == 0


def test_a_rank_counts_as_busy_from_its_first_start_until_it_stops(kernels, path, other):
    cores, watcher = shared(kernels, path, 4), other()
    start, stop = cores.start_computing, cores.stop_computing
    for action, seen in ((lambda: None, 0), (start, 1), (start, 1), (stop, 0)):
        action()
        assert watcher.do("sum(busy_ranks.others())") == str(seen)


def test_ranks_agree_on_their_order_and_each_keeps_a_thread(kernels, path, other):
    ranks = [other() for _ in range(4)]
    places = sorted(rank.do("busy_ranks.others()") for rank in ranks)
    assert places == ["(0, 3)", "(1, 2)", "(2, 1)", "(3, 0)"]
    assert threads_on_start(shared(kernels, path, 2)) == 1


def test_a_tensor_parallel_rank_leaves_room_for_a_peer_that_is_late(kernels, path):
    cores = shared(kernels, path, 8, num_ranks=4, num_in_step=2)
    assert threads_on_start(cores) == 4
    cores.stop_computing()
    assert cores.num_threads == 2


def test_spare_helpers_sleep_through_runs_and_the_bits_stay(kernels, path, other):
    torch.manual_seed(0)
    linear, x = kernels.linear(torch.randn(500, 96).bfloat16(), None), torch.randn(70, 96)
    alone = linear(x)
    cores, helpers = with_helpers(lambda: shared(kernels, path, 4))
    rank = other()
    for action, num_helpers in (("leave", 3), ("enter", 1), ("leave", 3)):
        rank.do(f"busy_ranks.{action}()")
        cores.start_computing()
        before = switches_once_asleep(helpers)
        assert all(torch.equal(linear(x), alone) for _ in range(5))
        after = switches_once_asleep(helpers)
        assert sum(a != b for a, b in zip(before, after, strict=True)) == num_helpers


def test_helpers_are_pinned_within_the_slice_and_the_caller_is_not(kernels, path, other):
    low, high = CPUS[0], CPUS[-1]
    layout = [[low], [low], [high], [high]]
    cores, helpers = with_helpers(lambda: shared(kernels, path, 4, layout=layout))
    rank = other()
    cores.start_computing()
    own_slice = high if rank.do("busy_ranks.others()") == "(0, 1)" else low
    masks = [os.sched_getaffinity(helper) for helper in helpers]
    assert sorted(map(sorted, masks)) == sorted([[own_slice], CPUS, CPUS])
    assert sorted(os.sched_getaffinity(0)) == CPUS


@pytest.mark.parametrize("own", [CPUS[0], CPUS[-1]])
def test_a_helper_keeps_off_the_callers_core(kernels, path, own):
    layout = [[CPUS[0]], [CPUS[-1]]]
    cores, [helper] = with_helpers(lambda: shared(kernels, path, 2, layout=layout))
    os.sched_setaffinity(0, {own})
    try:
        cores.start_computing()
    finally:
        os.sched_setaffinity(0, CPUS)
    assert os.sched_getaffinity(helper) == {CPUS[0] + CPUS[-1] - own}


@pytest.mark.parametrize(
    ("physical", "ranks", "pins"), [(2, 2, True), (3, 2, False), (2, 3, False)]
)
def test_a_quota_or_a_crowd_of_ranks_means_no_pinning(
    kernels, path, monkeypatch, physical, ranks, pins
):
    monkeypatch.setattr(module, "usable_cores", lambda: 2)
    monkeypatch.setattr(module, "physical_cores", lambda: [CPUS[:1]] * physical)
    cores, [helper] = with_helpers(
        lambda: share_cores(kernels, EngineSettings(), ColocatedRanks(ranks))
    )
    assert threads_on_start(cores) == 2
    assert sorted(os.sched_getaffinity(helper)) == (CPUS[:1] if pins else CPUS)


def test_two_hardware_threads_are_one_core(tmp_path):
    assert physical_cores(tmp_path) == []
    for cpu in CPUS:
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text("0-1023\n")
    assert physical_cores(tmp_path) == [CPUS]


def test_given_threads_plain_torch_and_an_unusable_file_keep_the_fixed_share(kernels, path, caplog):
    path.mkdir()
    assert type(share_cores(kernels, EngineSettings(threads=1), ColocatedRanks())) is CoreShare
    assert (
        type(share_cores(TorchKernels(torch.float32), EngineSettings(), ColocatedRanks()))
        is CoreShare
    )
    assert not caplog.text
    assert type(share_cores(kernels, EngineSettings(), ColocatedRanks())) is CoreShare
    assert str(path) in caplog.text


def test_a_file_that_another_program_locks_is_not_waited_for(kernels, path, other):
    cores = shared(kernels, path, 4)
    assert threads_on_start(cores) == 4
    cores.stop_computing()
    rank = other()
    rank.do("fcntl.lockf(os.open(sys.argv[1], os.O_RDWR), fcntl.LOCK_EX)")
    assert threads_on_start(cores) == 2
    rank.process.kill()
    rank.process.wait(60)
    assert threads_on_start(cores) == 2
