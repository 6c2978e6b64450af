"""Finds the usable RDMA devices. Without one, Mooncake and NIXL silently fall back to TCP."""

from pathlib import Path

from kvrelay.common.errors import ConfigError


def usable_rdma_devices(root: Path = Path("/")) -> list[str]:
    """The names of the RDMA devices that this process can open.

    /sys alone would mislead: a container sees its host's devices in /sys, even if it lacks the
    files in /dev that it needs to open them.
    """
    if not any((root / "dev/infiniband").glob("uverbs*")):
        return []
    return sorted(path.name for path in (root / "sys/class/infiniband").glob("*"))


def require_rdma_devices(backend: str) -> None:
    """Raise `ConfigError` if there is no RDMA device for `backend`, which cannot use TCP."""
    if not usable_rdma_devices():
        raise ConfigError(
            f"the {backend} backend needs an RDMA card, but this process can use none (a container "
            "needs /dev/infiniband). Without one, use --transfer-backend tcp."
        )


def check_named_devices(named: str | None, usable: list[str]) -> None:
    """Raise `ConfigError` if --disaggregation-ib-device names a device that is not usable.

    `named` is that flag's value, in which a name may end in `:PORT`.
    """
    names = [name.partition(":")[0].strip() for name in named.split(",")] if named else []
    if missing := [name for name in names if name not in usable]:
        found = (
            f"only {', '.join(usable)}" if usable else "none (a container needs /dev/infiniband)"
        )
        raise ConfigError(
            f"--disaggregation-ib-device names {', '.join(missing)}, but of RDMA devices this "
            f"process can use {found}"
        )
