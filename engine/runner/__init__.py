"""Runs the scheduler's batches on the model. `base.py` is the engine's contract with a runner."""
