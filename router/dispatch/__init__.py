"""Runs a parsed request on workers, and moves it to other workers when one fails.

From the outside in: `choice_runner.py` runs all jobs of a request. `dispatcher.py`, the place to
start reading, makes attempts at one job until it finishes. For each attempt, `worker_selector.py`
picks the workers, `attempt.py` talks to them, and `failover.py` judges a failure.
"""
