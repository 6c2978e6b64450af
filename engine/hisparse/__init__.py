"""HiSparse: a request's KV stays in host memory, and the device holds what each step attends to.

At each layer a *selector* picks the top k tokens, and any that the request's *hot buffer* on the
device lacks are swapped in. `coordinator.py` allocates the device's pages for the scheduler.
`kv_access.py` runs a step on one rank, with the selector of `quest.py` or `indexer.py`.
"""
