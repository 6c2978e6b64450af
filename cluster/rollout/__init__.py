"""`kvrelay rollout`: replaces a running cluster's workers, one by one, and drops no request.

Start at `runner.py`, which checks the model (`model_check.py`), replaces the workers, and goes back
if that fails. `steps.py` decides which worker starts or stops next, and `replacement.py` does it.
"""
