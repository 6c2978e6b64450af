"""The operations that layers are made of, implemented once for each kind of device.

Start at `base.py`, whose `Kernels` protocol has three implementations: `reference/` in plain torch,
`cpu/` in C++, and `triton/` for CUDA. `choose.py` picks between the first two on a CPU.
"""
