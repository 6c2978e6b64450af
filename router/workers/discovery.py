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

_LOOKUP_INTERVAL_S = 2.0
_LOOKUP_TIMEOUT_S = 5.0
_MAX_WORKERS = 4096


@dataclass
class _DiscoveryTarget:
    """One HOST:PORT that an operator gave. A DNS name may stand for many workers."""

    role: str
    host: str
    port: int
    workers: dict[str, WorkerHandle] = field(default_factory=dict)  # By address, as last resolved.
    has_resolved: bool = False


class WorkerDiscovery:
    """Adds and removes the workers given by `--prefill`, `--decode` and `POST /workers`."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._targets: list[_DiscoveryTarget] = []

    async def start(self, given: list[tuple[str, str, int]]) -> None:
        """Add the workers at each (role, host, port). Their ids follow the order given."""
        self._targets = [_DiscoveryTarget(*each) for each in dict.fromkeys(given)]
        await self._resolve_and_apply(self._targets)

    async def add(self, role: str, host: str, port: int) -> list[WorkerHandle]:
        """Add the workers at an address or DNS name to a running router, and return them.

        Raises, and adds nothing, if all the addresses are known or a worker is rejected.
        """
        registry, target = self._registry, _DiscoveryTarget(role, host, port)
        if not (addresses := await _resolve(target)):
            raise InvalidRequestError(f"the name {host!r} has no address")
        if len(registry.workers) + len(addresses) > _MAX_WORKERS:
            raise InvalidRequestError(f"a router takes at most {_MAX_WORKERS} workers")
        known = {w.address: w.id for w in registry.workers if not w.leaving}
        if known.keys() >= set(addresses):
            raise InvalidRequestError(f"{addresses[0]} is already {known[addresses[0]]}")
        self._apply(target, addresses)
        added = list(target.workers.values())
        await registry.refresh(added)
        if rejection := next((worker.rejection for worker in added if worker.rejection), None):
            self._apply(target, [])
            await asyncio.gather(*(worker.removed.wait() for worker in added))
            raise InvalidRequestError(f"cannot add {join_address(host, port)}: {rejection}")
        self._targets.append(target)
        return added

    async def watch(self) -> NoReturn:
        """Resolve the DNS names periodically, for ever. IP addresses need no lookup."""
        while True:
            await asyncio.sleep(_LOOKUP_INTERVAL_S)
            self._targets = [each for each in self._targets if not _is_ip_address(each.host)]
            if self._targets:
                await self._resolve_and_apply(list(self._targets))

    async def _resolve_and_apply(self, targets: list[_DiscoveryTarget]) -> None:
        answers = await asyncio.gather(*map(_resolve, targets))
        for target, addresses in zip(targets, answers, strict=True):
            if addresses is not None:  # While the resolver is down, keep the workers that we have.
                self._apply(target, addresses)
        self._registry.roles_in_dns = {t.role for t in self._targets if not _is_ip_address(t.host)}
        self._registry.set_unresolved_names([t.host for t in self._targets if not t.has_resolved])

    def _apply(self, target: _DiscoveryTarget, addresses: list[str]) -> None:
        """Add and remove workers for the addresses that changed since the last lookup.

        Only changes count, so a worker that an operator has removed stays removed.
        """
        target.has_resolved |= bool(addresses)
        for address in target.workers.keys() - set(addresses):
            self._registry.remove(target.workers.pop(address))
        known = {(w.role, w.address) for w in self._registry.workers if not w.leaving}
        for address in addresses:
            if address not in target.workers and (target.role, address) not in known:
                target.workers[address] = self._registry.add(target.role)
                target.workers[address].connect(address)


async def _resolve(target: _DiscoveryTarget) -> list[str] | None:
    """The target's addresses: empty if the name does not exist, None if the resolver failed."""
    if _is_ip_address(target.host):
        return [join_address(target.host, target.port)]
    lookup = asyncio.get_running_loop().getaddrinfo(target.host, None, type=socket.SOCK_STREAM)
    try:
        found = await asyncio.wait_for(lookup, _LOOKUP_TIMEOUT_S)
    except socket.gaierror as error:
        return [] if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    except (OSError, UnicodeError):
        return None
    # A host with both an IPv4 and an IPv6 address is still one worker, so prefer IPv4.
    found = [each for each in found if each[0] == socket.AF_INET] or found
    return sorted({join_address(str(each[4][0]), target.port) for each in found})


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
