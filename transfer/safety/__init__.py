"""Keeps a page from being reused while a write from a failed handoff may still land in it.

Start at quarantine.py, which holds such pages for the whole worker. On each rank, pending_fences.py
asks the sender to confirm that its writes are over, and otherwise starts a *fence*, which blocks
those writes on the decode side (address_windows.py). Checksums, the other safeguard, are verified
by `CommonKVReceiver.landed`.
"""
