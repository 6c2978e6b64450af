"""Every kernel in plain torch. Start at `kernels.py`.

These define the right results: the tests compare the C++ and Triton kernels with them. They also
serve on a CPU that has no C++ compiler.
"""
