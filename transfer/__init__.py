"""The handoff of a prompt's KV from a prefill worker to a decode worker.

A role calls `KVTransferManager`, in manager.py. The manager reaches agreement among the worker's
ranks (ranks/), each of which runs senders or receivers (base.py) on a backend (backends/). Read
base.py first for the protocol. control/ carries the protocol's messages, plan.py says which bytes
move, and safety/ guards the pages of a failed handoff.

The names exported here are public: they are all that a backend plug-in needs.
"""

from kvrelay.cache.layout import KVCacheSpec, PageMemory
from kvrelay.common.errors import ConfigError
from kvrelay.proto.handoff_pb2 import BackendOffer, Chunk, Destinations
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender, PageWrite
from kvrelay.transfer.one_sided import Library, OneSidedBackend
from kvrelay.transfer.plan import CopyPlan, CopyRange
from kvrelay.transfer.room import KVPoll, Room

__all__ = [
    "Backend",
    "BackendContext",
    "BackendOffer",
    "Chunk",
    "CommonKVReceiver",
    "CommonKVSender",
    "ConfigError",
    "CopyPlan",
    "CopyRange",
    "Destinations",
    "KVCacheSpec",
    "KVPoll",
    "Library",
    "OneSidedBackend",
    "PageMemory",
    "PageWrite",
    "Room",
]
