"""Networking that routers and workers share.

`addresses.py` parses addresses and opens listening sockets. `rpc.py` has the gRPC options and maps
errors to status codes. `http.py` has the HTTP server, and `hosts_and_origins.py` parses and checks
the hosts and origins that the server allows.
"""
