"""Takes from kvrelay's modules what macOS lacks. Copy this file into a folder as `sitecustomize.py`
and put the folder on PYTHONPATH, so that the file runs in every process of a cluster.

Other packages still see Linux, because their Linux builds could not run otherwise.
"""

import builtins
import errno
import fcntl
import re
import resource
import struct
import sys
import types

LINUX_ONLY = re.compile(
    r"""memfd_create|MFD_\w+|sched_[gs]et\w+|sched_getcpu|posix_f(advise|allocate)|fdatasync|pipe2
    |eventfd\w*|pidfd_\w+|splice|copy_file_range|\w+xattr|getrandom|[gs]etres[ug]id|waitid|prlimit
    |O_(DIRECT|TMPFILE|PATH|NOATIME)|MADV_(\w*HUGEPAGE|DO\w*(FORK|DUMP)|REMOVE)|MAP_POPULATE|epoll
    |TCP_(USER_TIMEOUT|KEEPIDLE|QUICKACK|CORK)|SO_PEERCRED|SOCK_(CLOEXEC|NONBLOCK)|MSG_MORE
    |SIGRT\w+|SIGPWR|sigtimedwait|sigwaitinfo|F_(OFD_\w+|\w+_SEALS|[GS]ETPIPE_SZ)|CLOCK_BOOTTIME""",
    re.VERBOSE,
)
LINUX_PATHS = re.compile(r"/(proc|sys|dev/(shm|infiniband))(/|$)")
MODULES = {"fcntl", "mmap", "os", "resource", "select", "signal", "socket", "sys", "time"}
real_import = builtins.__import__


def find_lock(file, command, query):
    """`fcntl` for F_GETLK, with `struct flock` in the field order of macOS's <sys/fcntl.h>."""
    assert command == fcntl.F_GETLK
    start, length, pid, kind, whence = struct.unpack("qqihh", query)
    answer = fcntl.fcntl(file, command, struct.pack("hhqqi4x", kind, whence, start, length, pid))
    kind, whence, start, length, pid = struct.unpack("hhqqi4x", answer)
    return struct.pack("qqihh", start, length, pid, kind, whence)


class WithoutLinux(types.ModuleType):
    """A standard module as macOS has it."""

    def __getattr__(self, name):
        if LINUX_ONLY.fullmatch(name):
            raise AttributeError(f"macOS has no {self.__name__}.{name}")
        if (self.__name__, name) == ("sys", "platform"):
            return "darwin"
        if (self.__name__, name) == ("fcntl", "fcntl"):
            return find_lock
        return getattr(sys.modules[self.__name__], name)

    def __setattr__(self, name, value):
        setattr(sys.modules[self.__name__], name, value)


def package_of(module_globals):
    return (module_globals or {}).get("__name__", "").partition(".")[0]


def import_without_linux(name, globals=None, locals=None, fromlist=(), level=0):
    module = real_import(name, globals, locals, fromlist, level)
    if name == "platform" and (globals or {}).get("__name__") == "kvrelay.engine.mlx.choice":
        return types.SimpleNamespace(system=lambda: "Darwin", machine=lambda: "arm64")
    return WithoutLinux(name) if name in MODULES and package_of(globals) == "kvrelay" else module


def hide_linux_paths(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and LINUX_PATHS.match(str(arguments[0])):
        caller = sys._getframe(1)
        while caller.f_back and package_of(caller.f_globals) in sys.stdlib_module_names:
            caller = caller.f_back
        if package_of(caller.f_globals) == "kvrelay":
            raise FileNotFoundError(errno.ENOENT, "macOS has no such file", str(arguments[0]))


if __name__ == "sitecustomize":
    builtins.__import__ = import_without_linux
    sys.addaudithook(hide_linux_paths)
    # A shell on macOS starts with this soft limit on open files.
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
