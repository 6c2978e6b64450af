"""The cluster secret, with which routers and workers authenticate each other on every socket.

Start at `secret.py`, which derives a key for each kind of socket. `certificates.py` makes TLS
certificates from those keys, and `zmq_curve.py` secures ZMQ. `secret_file.py` supplies a secret
when the operator gives none.
"""
