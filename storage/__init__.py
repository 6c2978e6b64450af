"""The storage tier, where KV pages outlive a worker and are shared between workers.

Start at base.py, the contract of a key-value store. local/ and remote/ implement it, and
registry.py picks a store from --storage-cache. page_format.py turns pages into keys and entries.

The names exported here are public: they are all that a store plug-in needs.
"""

from kvrelay.storage.base import Buffer, Store

__all__ = ["Buffer", "Store"]
