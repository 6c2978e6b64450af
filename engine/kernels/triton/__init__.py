"""The kernels for CUDA, written in Triton. Start at `kernels.py`, which is what a model calls.

Two rules hold in every file here:
- Arithmetic is float32, except in `tl.dot`, whose operands keep the model's dtype on a GPU.
  The reason is that Triton's interpreter, which runs the tests without a GPU, gets bfloat16 wrong.
- Nothing that varies between steps selects a compiled variant, unless the warm-up at start-up
  covers each case. A compile takes seconds, and the router would think that the worker is stuck.
"""
