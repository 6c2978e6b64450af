"""The simulator behind `kvrelay simulate`: replays a trace on a virtual clock, with no model.

Start at `simulation.py`. `router.py`, `controller.py` and `worker/` stand in for the real programs,
and leave each choice to the real policies: routing, local prefill, scheduling and sizing. None
needs torch. `costs.py` gives the time of a step, and `calibration.py` measures it on a cluster.
"""
