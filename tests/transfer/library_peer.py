"""One end of a real library in a process of its own, obeying a line at a time."""

import sys
import time

import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.config.settings import LOOPBACK, WorkerSettings
from kvrelay.engine.memory.pool import HostPool
from kvrelay.transfer import BackendContext
from kvrelay.transfer.backends.mooncake import MooncakeLibrary
from kvrelay.transfer.backends.nixl import NixlLibrary
from kvrelay.transfer.plan import CopyRange
from kvrelay.transfer.safety.address_windows import AddressWindows, mapper_of

NUM_PAGES = 64
GROUP = KVCacheSpec("full", 1, 1, 1024, 1024, "float32")  # 8 MiB pages: a stop cuts a write in two.


class Peer:
    def __init__(self, backend, role, timeout_s):
        self.pool = pool = HostPool(GROUP, NUM_PAGES, shared=True)
        settings = WorkerSettings(transfer_timeout_s=float(timeout_s))
        context = BackendContext(role, pool, LOOPBACK, LOOPBACK, settings, lambda: None)
        self.library = library = {"mooncake": MooncakeLibrary, "nixl": NixlLibrary}[backend](
            context
        )
        pool.tensor.fill_(role == "prefill")
        if role == "prefill":
            library.register(pool.address)
        else:
            self.windows = AddressWindows(
                pool.address, mapper_of(pool), library.register, library.unregister
            )

    def open(self):
        self.window = self.windows.enter()
        return f"{self.library.endpoint().hex()} {self.window.address}"

    def write(self, endpoint, address):
        starts = range(0, self.pool.num_bytes, GROUP.page_bytes)
        copies = [
            CopyRange(self.pool.address + at, int(address) + at, GROUP.page_bytes) for at in starts
        ]
        try:
            self.library.write(bytes.fromhex(endpoint), copies)
        except Exception as error:
            return f"failed: {error!r}"
        return "completed"

    def await_first_bytes(self):
        while not self.pool.tensor[:, 0, 0, 0, 0].any():
            time.sleep(1e-4)

    def reuse(self, fence):
        """Gives the pages to another request, whose KV is all zeros."""
        self.windows.leave(self.window)
        if fence == "fence":
            self.windows.retire(self.window)
            assert self.window.fenced
        self.pool.tensor.zero_()

    def share_written(self):
        return float(torch.count_nonzero(self.pool.tensor)) / self.pool.tensor.numel()


if __name__ == "__main__":
    torch.set_num_threads(1)
    peer = Peer(*sys.argv[1:])
    for line in sys.stdin:
        command, *arguments = line.split()
        print("answer", getattr(peer, command)(*arguments), flush=True)
