"""Stores behind a server: Mooncake Store and LMCache. Start at remote_store.py.

Each library runs in a child process of the rank. client_process.py is that process's loop,
mooncake_store.py and lmcache_store.py are its programs, and servers.py parses the URLs.
"""
