"""Carries out moves between tiers on one rank, on background threads.

The *tiers* of the prefix cache are the device, host memory and storage. A *move* is one operation
on a list of pages, its *items*, and `MoveKind` lists the operations. A *stash* is a temporary copy
of pages that are to be written to storage, so that the pages need not stay locked meanwhile.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial

import torch

from kvrelay.cache.tier_moves import MoveItem, MoveKind, TierMove
from kvrelay.common.background_thread import BackgroundThread
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.memory.staging import completed_on, side_stream
from kvrelay.engine.tiers.storage_io import StorageIO

logger = logging.getLogger(__name__)


class RankMover:
    """Copies this rank's shard of each page.

    `device` and `host` have the tiers' pools, by the name of their cache group: the set of layers
    that share the pool.
    """

    def __init__(
        self, device: Mapping[str, KVPool], host: Mapping[str, KVPool], storage_io: StorageIO | None
    ) -> None:
        self._device, self._host, self._storage_io = device, host, storage_io
        self._stashes: dict[int, list[bytes]] = {}  # Each stash's pages, by `TierMove.stash_id`.
        # Three threads, so that a slow store never delays the host tier, and writes to storage
        # never delay reads from it.
        copies, reads, writes = (BackgroundThread(f"kv-{job}") for job in ("copy", "read", "write"))
        self._threads = dict.fromkeys(MoveKind, copies)
        self._threads |= {MoveKind.PROBE: reads, MoveKind.READ: reads, MoveKind.WRITE: writes}
        self._stream = side_stream(next(iter(device.values())).tensor.device)

    @property
    def num_storage_failures(self) -> int:
        return self._storage_io.num_failures if self._storage_io else 0

    def start(self, move: TierMove, done: Callable[[list[bool]], None]) -> None:
        """Start a move. A background thread calls `done` with which items succeeded.

        Items of a cache group that this rank does not hold count as having succeeded.
        """
        self._threads[move.kind].submit(partial(self._run, move, done))

    def _run(self, move: TierMove, done: Callable[[list[bool]], None]) -> None:
        own = [item for item in move.items if item.group in self._device]
        try:
            succeeded = dict(zip(own, self._carry_out(move, own), strict=True))
        except Exception:
            logger.exception("a move between tiers has failed")
            succeeded = dict.fromkeys(own, False)
        done([succeeded.get(item, True) for item in move.items])

    def _carry_out(self, move: TierMove, items: list[MoveItem]) -> list[bool]:
        source, target = self._device, self._host
        if move.kind in (MoveKind.LOAD, MoveKind.STASH_HOST):
            source, target = target, source
        if move.kind.fills_device:
            for item in items:
                self._device[item.group].prepare(item.target)
        match move.kind, self._storage_io:
            case MoveKind.SAVE | MoveKind.LOAD, _:
                with completed_on(self._stream), torch.inference_mode():
                    for group, _, page, target_page in items:
                        target[group].raw[target_page].copy_(
                            source[group].raw[page], non_blocking=True
                        )
            case MoveKind.STASH | MoveKind.STASH_HOST, _:
                pages = (source[item.group].export([item.source])[0] for item in items)
                self._stashes[move.stash_id] = list(map(bytes, pages))
            case MoveKind.WRITE, StorageIO() as storage_io:
                return storage_io.write(items, self._stashes.pop(move.stash_id))
            case MoveKind.PROBE, StorageIO() as storage_io:
                return storage_io.probe(items)
            case MoveKind.READ, StorageIO() as storage_io:
                return storage_io.read(items)
            case _:
                raise RuntimeError("this rank has no storage")
        return [True] * len(items)
