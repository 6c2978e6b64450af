"""Structured output: keeps a request's tokens within a grammar, with llguidance.

Start with `matcher.py`, which gives each output its mask of allowed tokens. `manager.py` makes the
matchers on a thread of its own, from the grammars that `compiler.py` compiles. `batch.py` computes
the masks of several outputs at once.
"""
