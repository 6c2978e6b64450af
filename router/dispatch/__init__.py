"""Runs a parsed request on workers, and moves it to other workers when one fails.

A *job* is one choice of a request, and an *attempt* is one try at a job, on one decode worker and
at most one prefill worker.

From the outside in: `choice_runner.py` runs all jobs of a request. `dispatcher.py`, the place to
start reading, makes attempts at one job until it finishes. For each attempt, `worker_selector.py`
picks the workers, `attempt.py` talks to them, and `failover.py` judges a failure.
"""
