"""Bookkeeping of KV pages: who holds each page, and which prefixes are cached in which tier.

Nothing here imports torch or touches a page's bytes. Start at base.py for the contract that the
scheduler uses, then read radix.py, which implements it. layout.py describes the pages, tiers.py
adds host memory and storage, and the event*.py files tell routers what is cached.
"""

from kvrelay.cache.base import BasePrefixCache
from kvrelay.cache.events import KVCacheEventRecorder

__all__ = ["BasePrefixCache", "KVCacheEventRecorder"]
