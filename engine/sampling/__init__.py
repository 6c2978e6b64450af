"""From logits to tokens: bias, penalties, grammar masks, the draw, and log-probabilities.

`base.py` is the contract. `cpu.py` and `cuda.py` implement it, with the same rules and noise.
"""
