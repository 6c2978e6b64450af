"""The handoff of KV from a prefill worker to a decode worker."""

from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.base import CommonKVSender
from kvrelay.transfer.one_sided import OneSidedBackend
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import KVPoll

__all__ = ["BackendContext", "CommonKVReceiver", "CommonKVSender", "KVPoll", "OneSidedBackend"]
