"""The storage tier: where pages outlive a worker and are shared between workers."""

from kvrelay.storage.base import Buffer, Store

__all__ = ["Buffer", "Store"]
