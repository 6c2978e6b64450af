"""Exports the receiver base class, which base.py defines."""

from kvrelay.transfer.base import CommonKVReceiver

__all__ = ["CommonKVReceiver"]
