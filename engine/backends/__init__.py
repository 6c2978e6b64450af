"""Everything that differs between kinds of device, in one object that is chosen at start-up.

`base.py` is the contract, and `choose.py` picks `cpu.py` or `cuda.py`.
"""
