"""The cluster secret, which closes every socket between routers and workers to other callers.

Start at `secret.py`, which derives a key for each kind of socket. `certificates.py` makes TLS
certificates from those keys, and `zmq_curve.py` secures ZMQ. `secret_file.py` supplies a secret
when the operator gives none.
"""
