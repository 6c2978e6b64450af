"""Weight formats: how a layer's projection matrices are stored and multiplied.

Start at `base.py`, which has the `LinearMethod` that layers are built with. `fp8.py`, `q8_0.py` and
`q4_0.py` each define one format, and `formats.py` lists them. All formats share one memory layout
(`packing.py`) and one Triton kernel (`matmul.py`), which `linear.py` launches with `tiles.py`.
"""
