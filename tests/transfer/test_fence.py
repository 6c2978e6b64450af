"""The fence on the real libraries, with either side stopped in the middle of a write."""

import contextlib
import signal
import subprocess
import sys
import time

import pytest

from kvrelay.transfer.backends.nixl import can_fence
from tests.support.marks import quick_only_for
from tests.support.pair import ONE_SIDED, need_backend
from tests.support.programs import ROOT


class Remote:
    def __init__(self, process):
        self.send_signal = process.send_signal
        self._process = process

    def tell(self, command):
        print(command, file=self._process.stdin, flush=True)

    def answer(self):
        return next(line for line in self._process.stdout if line.startswith("answer "))[7:-1]

    def ask(self, command):
        self.tell(command)
        return self.answer()


@contextlib.contextmanager
def pair(backend, timeout_s):
    need_backend(backend)
    with contextlib.ExitStack() as stack:
        remotes = []
        for role in ("prefill", "decode"):
            command = [
                sys.executable,
                "-m",
                "tests.transfer.library_peer",
                backend,
                role,
                str(timeout_s),
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
            stack.callback(process.kill)
            remotes.append(Remote(process))
        yield remotes


def stop_mid_write(sender, receiver, stopped):
    sender.tell(f"write {receiver.ask('open')}")
    receiver.ask("await_first_bytes")
    stopped.send_signal(signal.SIGSTOP)


def assert_the_pair_still_works(sender, receiver):
    assert sender.ask(f"write {receiver.ask('open')}") == "completed"
    assert receiver.ask("share_written") == "1.0"


@pytest.mark.parametrize("backend", quick_only_for(["nixl"], ONE_SIDED))
def test_a_paused_sender_that_wakes_writes_into_reused_pages_unless_fenced(backend):
    with pair(backend, 60) as (sender, receiver):
        for fence, is_corrupted in (("none", True), ("fence", False)):
            stop_mid_write(sender, receiver, sender)
            receiver.ask(f"reuse {fence}")
            sender.send_signal(signal.SIGCONT)
            sender.answer()
            assert (float(receiver.ask("share_written")) > 0) == is_corrupted
            if is_corrupted:
                receiver.ask("open")
                receiver.ask("reuse none")
        assert_the_pair_still_works(sender, receiver)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ONE_SIDED)
def test_a_write_that_timed_out_on_a_paused_receiver_does_not_land_after_the_fence(backend):
    with pair(backend, 5) as (sender, receiver):
        stop_mid_write(sender, receiver, receiver)
        assert sender.answer().startswith("failed")
        receiver.tell("reuse fence")  # The first thing that it does on waking.
        receiver.send_signal(signal.SIGCONT)
        receiver.answer()
        time.sleep(2)  # Nothing says when a write that has failed is over.
        assert receiver.ask("share_written") == "0.0"
        assert_the_pair_still_works(sender, receiver)


@pytest.mark.parametrize(
    ("ucx_tls", "fenceable"),
    [
        ("^cma,knem,xpmem", True),
        ("rc,tcp,posix", True),
        ("^sm", True),
        ("^cma", False),
        ("sm,tcp", False),
        ("all", False),
    ],
)
def test_no_fence_is_claimed_where_ucx_may_copy_past_it(ucx_tls, fenceable):
    assert can_fence(ucx_tls) == fenceable
