"""Speculative decoding: a cheap guess at a stream's next tokens, which one step then verifies.

Start at `base.py`, the contract of a drafter. `ngram.py` and `draft_model.py` are the drafters, and
`choose.py` picks one. `speculator.py` decides how many draft tokens each stream gets, with the cost
that `row_cost.py` measures. `runner/verification.py` accepts or rejects the draft tokens.
"""
