"""The handoff's control plane: the small messages that workers exchange about KV transfers.

The messages are defined in proto/handoff.proto, and any of them may be lost or duplicated. Start at
sender.py, which addresses them; channel.py carries them over ZMQ. KV bytes never pass through here.
"""
