"""Reading a model's weights.

Start at `loader.py`, through which layers read their rank's part of each tensor. Below it,
`checkpoint.py` reads and hashes the safetensors files.
"""
