"""`--device mlx`: a second `ModelRunner`, which runs dense models with Apple's MLX.

Start at `runner.py`. `choice.py` decides whether a worker uses MLX, and is the only file here that
can be imported without the `mlx` extra. `loading.py` reads the weights into `model.py`, and
`kv_copies.py` moves KV between the worker's pools and MLX.
"""
