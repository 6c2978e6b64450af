"""The built-in transfer backends. Each holds only what differs in how KV bytes move.

registry.py lists them, and decides which ones a worker offers. shm.py is the shortest complete
example. mooncake.py, nixl.py, mori.py and ascend.py only adapt libraries to `OneSidedBackend`.
"""
