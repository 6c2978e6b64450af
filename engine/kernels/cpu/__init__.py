"""The tuned CPU kernels. Start at `kernels.py`, which implements `Kernels`.

The C++ source is in `csrc/`. `build.py` compiles it at first use, and `library.py` declares its
functions and structs for ctypes. `quantized.py` has the product on quantized weights, and
`recording.py` repeats a step's calls without Python.
"""
