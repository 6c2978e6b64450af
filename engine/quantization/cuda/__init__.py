"""Quantized matrix products on a GPU. The modules here import Triton.

`fp8.py`, `q8_0.py` and `q4_0.py` each define one `WeightFormat`, and `formats.py` lists them. All
formats share one memory layout (`packing.py`) and one Triton kernel (`matmul.py`), which
`linear.py` launches with `tiles.py`.
"""
