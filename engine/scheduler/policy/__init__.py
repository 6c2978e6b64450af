"""What a worker's scheduler does next, and how much of it. `kvrelay simulate` runs this code too.

`fair_share.py` orders the queue and picks the requests to retract; start there. `urgency.py` ranks
requests by priority, team and deadline. `pacer.py` sizes each step to the latency targets, from the
costs that `cost_estimator.py` has measured.
"""
