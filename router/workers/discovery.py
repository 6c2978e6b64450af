"""Turns addresses and DNS names into workers, and follows the names as their addresses change."""

import asyncio
import ipaddress
import socket
from dataclasses import dataclass, field
from typing import NoReturn

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.net.addresses import join_address
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.registry import WorkerRegistry

_INTERVAL_S = 2.0
_TIMEOUT_S = 5.0
_MAX_WORKERS = 4096


@dataclass
class _Name:
    role: str
    host: str
    port: int
    workers: dict[str, WorkerHandle] = field(default_factory=dict)  # By address, as last resolved.
    resolved_once: bool = False


class WorkerDiscovery:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._names: list[_Name] = []

    async def start(self, given: list[tuple[str, str, int]]) -> None:
        """Takes each one's role, host and port. Ids follow this order."""
        self._names = [_Name(*each) for each in dict.fromkeys(given)]
        await self._follow(self._names)

    async def add(self, role: str, host: str, port: int) -> list[WorkerHandle]:
        """Raises, and adds nothing, if the address is known or is that of the wrong worker."""
        registry, name = self._registry, _Name(role, host, port)
        if not (addresses := await _resolve(name)):
            raise InvalidRequestError(f"the name {host!r} has no address")
        if len(registry.workers) + len(addresses) > _MAX_WORKERS:
            raise InvalidRequestError(f"a router takes at most {_MAX_WORKERS} workers")
        known = {w.address: w.id for w in registry.workers if not w.leaving}
        if known.keys() >= set(addresses):
            raise InvalidRequestError(f"{addresses[0]} is already {known[addresses[0]]}")
        self._apply(name, addresses)
        added = list(name.workers.values())
        await registry.refresh(added)
        if objection := next((worker.objection for worker in added if worker.objection), None):
            self._apply(name, [])
            await asyncio.gather(*(worker.removed.wait() for worker in added))
            raise InvalidRequestError(f"cannot add {join_address(host, port)}: {objection}")
        self._names.append(name)
        return added

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            self._names = [name for name in self._names if not _is_address(name.host)]
            if self._names:
                await self._follow(list(self._names))

    async def _follow(self, names: list[_Name]) -> None:
        for name, addresses in zip(names, await asyncio.gather(*map(_resolve, names)), strict=True):
            if addresses is not None:  # A resolver that is down takes no worker with it.
                self._apply(name, addresses)
        self._registry.named_roles = {n.role for n in self._names if not _is_address(n.host)}
        self._registry.await_names([name.host for name in self._names if not name.resolved_once])

    def _apply(self, name: _Name, addresses: list[str]) -> None:
        """Only changes count, so a worker that an operator has removed stays removed."""
        name.resolved_once |= bool(addresses)
        for address in name.workers.keys() - set(addresses):
            self._registry.remove(name.workers.pop(address))
        known = {(w.role, w.address) for w in self._registry.workers if not w.leaving}
        for address in addresses:
            if address not in name.workers and (name.role, address) not in known:
                name.workers[address] = self._registry.add(name.role)
                name.workers[address].connect(address)


async def _resolve(name: _Name) -> list[str] | None:
    """None if the resolver gave no answer."""
    if _is_address(name.host):
        return [join_address(name.host, name.port)]
    lookup = asyncio.get_running_loop().getaddrinfo(name.host, None, type=socket.SOCK_STREAM)
    try:
        found = await asyncio.wait_for(lookup, _TIMEOUT_S)
    except socket.gaierror as error:
        return [] if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    except (OSError, UnicodeError):
        return None
    # A host that has addresses of both families is still one worker.
    found = [each for each in found if each[0] == socket.AF_INET] or found
    return sorted({join_address(str(each[4][0]), name.port) for each in found})


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
