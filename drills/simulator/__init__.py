"""The simulator behind `kvrelay simulate`: replays a trace on a virtual clock, with no model.

Start at `simulation.py`. The simulator runs the real prefix cache, KV index, routing policies and
scheduling policy, and needs no torch. Only the time of a step is modelled, by `costs.py`, and
`calibration.py` fits that model to a running cluster.
"""
