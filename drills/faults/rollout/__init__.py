"""The drills of `kvrelay rollout`. `scripts.py` has them; `checkpoints.py` makes their models."""
