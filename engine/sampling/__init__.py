"""From logits to tokens: bias, penalties, grammar masks, the draw, and log-probabilities.

Start with `params.py`, which has the plain data, and `base.py`, the contract. `cpu.py` and
`cuda.py` implement the contract, with the same rules and the same random numbers, which
`noise.py` defines.
"""
