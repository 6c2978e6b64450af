"""Decides which requests a worker runs next, and how many prompt tokens each step computes.

`fair_share.py` orders the queue and picks the requests to retract; start there. `urgency.py` ranks
requests by priority, team and deadline. `pacer.py` sizes each step to the latency targets, from the
costs that `cost_estimator.py` has measured. `kvrelay simulate` runs this package too.
"""
