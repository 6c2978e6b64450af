"""Tools that drive a cluster from outside, as its clients and its operator would.

- `load/`: sends synthetic requests or a trace, for `kvrelay bench`.
- `batch/`: runs a file of requests at low priority, for `kvrelay batch`.
- `simulator/`: replays a trace with no model, for `kvrelay simulate`.
- `faults/`: injects faults under load and checks the recovery, for `kvrelay drill`.
- `endpoint.py`: the HTTP client that these tools and the other commands use.
"""
