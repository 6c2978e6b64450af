"""Bookkeeping of KV pages, without torch: layout, allocator, prefix tree and events."""

from kvrelay.cache.base import BasePrefixCache
from kvrelay.cache.events import KVCacheEventRecorder

__all__ = ["BasePrefixCache", "KVCacheEventRecorder"]
