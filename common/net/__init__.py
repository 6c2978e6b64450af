"""Networking that routers and workers share.

`addresses.py` parses addresses and opens listening sockets. `rpc.py` has the gRPC options and maps
errors to status codes. `http.py` and `hosts_and_origins.py` serve the HTTP servers.
"""
