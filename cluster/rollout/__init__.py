"""`kvrelay rollout`: replaces a running cluster's workers, one by one, and drops no request.

Start at `runner.py`, which checks the model (`model_check.py`), replaces the workers, and rolls
back to the old model if that fails. `steps.py` decides which worker starts or stops next,
`replacement.py` starts or stops that worker, and `trial.py` tests a new worker.
"""
