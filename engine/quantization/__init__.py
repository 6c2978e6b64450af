"""Weight formats: how a model's matrices are stored and multiplied.

Start at `base.py`, which has the `LinearMethod` that layers are built with, and `matrix.py`, which
has the `QuantizedMatrix` that a checkpoint gives to a method. `cpu.py` and `cuda/` are the methods
of the two devices, and `choose.py` picks one. Both fall back on `dense.py` for a matrix that they
have no kernel for. *Dense* means unquantized here. `checkpoints/` reads the quantized formats of
safetensors files.
"""
