"""Reading a model's weights.

Start at `loader.py`, through which layers read their rank's part of each tensor. Below it,
`open.py` chooses the `Checkpoint` (`base.py`) that reads and hashes safetensors or GGUF files.
"""
