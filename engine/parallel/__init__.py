"""How ranks work side by side.

`communicator.py` moves activations between the ranks of one worker, for tensor and pipeline
parallelism. `cores.py` divides a machine's CPU cores among the ranks of all its workers, which
learn about each other through `busy_ranks.py`.
"""
