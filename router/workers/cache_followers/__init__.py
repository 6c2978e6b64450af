"""Keeps the router's index of each worker's cached pages current.

`base.py` has the contract. `worker_events.py` follows one of kvrelay's workers, and
`server_events.py` another engine's server.
"""
