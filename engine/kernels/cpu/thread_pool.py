"""The Python owner of the C++ thread pool in `csrc/thread_pool.h`."""

import ctypes
import weakref


class KernelThreadPool:
    """The threads that the C++ kernels run on. They stop when this object is freed.

    A count of threads includes the thread that calls a kernel. The others are *helpers*.
    """

    def __init__(self, library: ctypes.CDLL, num_threads: int) -> None:
        self._library = library
        self.handle: int = library.kv_start_threads(num_threads)  # Each kernel's first argument.
        # The pool is not stopped at exit, when the worker's loop may still be inside a kernel.
        weakref.finalize(self, library.kv_stop_threads, self.handle).atexit = False

    def resize(self, num_threads: int) -> None:
        """Use this many threads from now on. Call it only between kernels."""
        self._library.kv_use_threads(self.handle, num_threads, None)

    def pin_helpers(self, cpus: list[int]) -> None:
        """Use one helper for each of `cpus`, and bind the helper to that CPU."""
        self._library.kv_use_threads(
            self.handle, len(cpus) + 1, (ctypes.c_int64 * len(cpus))(*cpus)
        )

    def current_cpu(self) -> int:
        """The CPU that the calling thread runs on, or -1 if the system does not say."""
        cpu: int = self._library.kv_current_cpu()
        return cpu
