"""Speculative decoding: a cheap guess at a stream's next tokens, which one step then verifies.

Start at `base.py`, the contract of a drafter. `choose.py` picks the drafter, and `speculator.py`
decides how many draft tokens each stream gets.
"""
