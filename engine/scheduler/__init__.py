"""Decides which requests run and which tokens each step computes. Nothing here touches a tensor.

Start with `request.py` (a request and its phases), then `scheduler.py`. The scheduler asks
`policy/` who goes first and how long a step may be, and `kv_cache_manager.py` for pages.
`outputs.py` has the plain data that the scheduler exchanges with the model runner.
"""
