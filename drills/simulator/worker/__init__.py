"""One simulated worker. Start at `worker.py`, which times the steps that `scheduler.py` plans."""
