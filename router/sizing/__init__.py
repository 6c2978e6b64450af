"""Decides how many workers of each role a cluster should have. No module here does any I/O.

`demand.py` measures the work that arrives, from the workers' polled states. `need.py` turns that
work into a number of workers for each role, and `autoscaler.py` decides when to act on that number.
`kvrelay serve --autoscale` and `kvrelay simulate --autoscale` both run this code.
"""
