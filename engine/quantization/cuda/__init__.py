"""Quantized matrix products on a GPU. The modules here import Triton.

Start at `method.py`, which has the `LinearMethod`. `fp8.py`, `q8_0.py`, `q4_0.py`, `int4.py` and
`mxfp4.py` define the `WeightFormat`s, `formats.py` lists them, and `stored.py` maps a checkpoint's
quantized matrices onto them. All formats share one memory layout (`packing.py`) and one Triton
kernel (`matmul.py`), which `linear.py` launches with `tiles.py`. `expert_matmul.py` has that
kernel's variant for routed experts.
"""
