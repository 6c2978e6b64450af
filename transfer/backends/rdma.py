"""Which RDMA devices this process can use. Given none, the libraries use TCP without a word."""

from pathlib import Path

from kvrelay.common.errors import ConfigError


def usable_rdma_devices(root: Path = Path("/")) -> list[str]:
    """A container sees its host's devices in /sys, even if it has no device file to open."""
    if not any((root / "dev/infiniband").glob("uverbs*")):
        return []
    return sorted(path.name for path in (root / "sys/class/infiniband").glob("*"))


def check_named_devices(named: str | None, usable: list[str]) -> None:
    """`named` is the value of --disaggregation-ib-device, where a name may end in `:PORT`."""
    names = [name.partition(":")[0].strip() for name in named.split(",")] if named else []
    if missing := [name for name in names if name not in usable]:
        found = (
            f"only {', '.join(usable)}" if usable else "none (a container needs /dev/infiniband)"
        )
        raise ConfigError(
            f"--disaggregation-ib-device names {', '.join(missing)}, but of RDMA devices this "
            f"process can use {found}"
        )
