"""Runs the scheduler's steps on the model.

Start with `base.py`, the contract between the engine and a runner. `torch_runner.py` implements it
on a worker's first rank, and `stage.py` runs the layers that one rank holds. `cuda_graphs.py` and
`cpu_replay.py` take Python out of a decode step's layers. `draft_runner.py` runs the draft model of
speculative decoding, and `verification.py` samples a step that has draft tokens.
"""
