"""Starts a private Ray on this machine, or joins an existing Ray cluster and checks it.

Start at `runtime.py`.
"""
