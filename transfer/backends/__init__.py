"""The built-in transfer backends. Each holds only what differs in how KV bytes move.

registry.py lists them, and decides which ones a worker offers. shm.py is the shortest complete
example. mooncake.py and nixl.py only adapt their libraries to `OneSidedBackend`.
"""
