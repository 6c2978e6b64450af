"""The planner behind `kvrelay plan`: the fewest workers that meet latency targets on a trace.

Start at `search.py`, which tries cluster sizes in the simulator. `bounds.py` works out what holds
for every size, and `estimates.py` gives a worker's costs when there is no calibration.
"""
