"""The lowest layer of the engine: choosing a device, copying to it, and allocating host memory.

`devices.py` resolves `--device`. `copies.py` uploads a step's small inputs without stalling a GPU.
`host_memory.py` maps the large blocks that KV pools and packed weights live in, and
`weight_arena.py` lets the workers of one machine share their packed weights.
"""
