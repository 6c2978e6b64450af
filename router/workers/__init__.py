"""The router's workers: how to call them, which are healthy, and which can exchange KV.

Start at `base.py`, the `Worker` protocol, and `job.py`, the plain types that go through it.
`grpc_worker.py` implements the protocol, and is the only file in the router that knows protobuf.
`http/` implements it for the servers of other engines.
`registry.py` keeps a `WorkerHandle` (`handle.py`) for each worker, and `cache_followers/` keeps
each handle's index of cached pages current.
"""
