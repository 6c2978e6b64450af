"""How a worker is chosen for a prompt: the policies, and the load and KV index that they read.

Nothing here does I/O, so `kvrelay simulate` runs the same code. Start at `policies.py`.
"""
