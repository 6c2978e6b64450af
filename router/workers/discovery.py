"""Turns addresses and DNS names into workers, and follows the names as their addresses change."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn, Self

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.net.addresses import is_loopback, join_address, split_address
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.http.url import HostPort, ServerUrl
from kvrelay.router.workers.registry import WorkerRegistry

logger = logging.getLogger(__name__)

_LOOKUP_INTERVAL_S = 2.0
_LOOKUP_TIMEOUT_S = 5.0
_MAX_WORKERS = 4096
_SERVER_CHECK_TIMEOUT_S = 20  # The check of a new server compares its whole vocabulary.


@dataclass
class _DiscoveryTarget:
    """One HOST:PORT or URL that an operator gave. A DNS name may stand for many workers."""

    role: str
    host: str
    port: int
    server_url: ServerUrl | None
    workers: dict[str, WorkerHandle] = field(default_factory=dict)  # By address, as last resolved.
    has_resolved: bool = False

    @classmethod
    def of(cls, role: str, address: HostPort | ServerUrl) -> Self:
        if isinstance(address, ServerUrl):
            return cls(role, address.host, address.port, address)
        return cls(role, *address, None)

    def worker_at(self, address: str) -> str | ServerUrl:
        """What to connect to, for one of the IP:PORT addresses that the target resolves to."""
        return self.server_url.at(split_address(address)[0]) if self.server_url else address


class WorkerDiscovery:
    """Adds and removes the workers given by `--prefill`, `--decode` and `POST /workers`."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._targets: list[_DiscoveryTarget] = []

    async def start(self, given: Iterable[tuple[str, HostPort | ServerUrl]]) -> None:
        """Add the workers at each (role, address). Their ids follow the order given."""
        self._targets = [_DiscoveryTarget.of(*each) for each in dict.fromkeys(given)]
        await self._resolve_and_apply(self._targets)

    async def add(self, role: str, address: HostPort | ServerUrl) -> list[WorkerHandle]:
        """Add the workers at an address or DNS name to a running router, and return them.

        Raises, and adds nothing, if all the addresses are known or a worker is rejected.
        """
        registry, target = self._registry, _DiscoveryTarget.of(role, address)
        if not (addresses := await _resolve(target)):
            raise InvalidRequestError(f"the name {target.host!r} has no address")
        if len(registry.workers) + len(addresses) > _MAX_WORKERS:
            raise InvalidRequestError(f"a router takes at most {_MAX_WORKERS} workers")
        known = {w.address: w.id for w in registry.workers if not w.leaving}
        names = [str(target.worker_at(each)) for each in addresses]
        if known.keys() >= set(names):
            raise InvalidRequestError(f"{names[0]} is already {known[names[0]]}")
        self._apply(target, addresses)
        added = list(target.workers.values())
        await registry.refresh(added)
        if checking := [w.refresh() for w in added if target.server_url and not w.is_up]:
            await asyncio.wait(checking, timeout=_SERVER_CHECK_TIMEOUT_S)
        if rejection := next((worker.rejection for worker in added if worker.rejection), None):
            self._apply(target, [])
            await asyncio.gather(*(worker.removed.wait() for worker in added))
            name = target.server_url or join_address(target.host, target.port)
            raise InvalidRequestError(f"cannot add {name}: {rejection}")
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
            worker_address = target.worker_at(address)
            if address not in target.workers and (target.role, str(worker_address)) not in known:
                target.workers[address] = self._registry.add(target.role)
                target.workers[address].connect(worker_address)
                _warn_if_unencrypted(worker_address)


def _warn_if_unencrypted(url: str | ServerUrl) -> None:
    if isinstance(url, ServerUrl) and url.scheme == "http" and not is_loopback(url.host):
        logger.warning("prompts go to %s unencrypted, as its URL asks. https:// avoids that.", url)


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
