"""The kernels for CUDA, written in Triton. Start at `kernels.py`, which is what a model calls.

Two rules hold in every file here:
- Loaded values become float32 before any arithmetic. Triton's interpreter, which runs these
  kernels where there is no GPU, gets bfloat16 arithmetic wrong.
- Nothing that varies between steps selects a compiled variant, unless the warm-up at start-up
  covers each case. A compile takes seconds, and the router would take the worker for stuck.
"""
