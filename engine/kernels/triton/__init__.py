"""The kernels for CUDA, written in Triton. Start at `kernels.py`, which is what a model calls.

Two rules hold in every file here:
- Arithmetic is at least float32, because Triton's interpreter, which runs the tests without a GPU,
  gets bfloat16 wrong. The exception is `tl.dot` on a GPU, whose operands keep the model's dtype, or
  in Gated DeltaNet use TF32.
- Nothing that varies between steps selects a compiled variant, unless the warm-up at start-up
  covers each case. A compile takes seconds, and the router would think that the worker is stuck.
"""
