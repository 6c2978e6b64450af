"""The decode role: receives or computes a prompt's KV, then generates every output token.

Start at `DecodeRole.step` in role.py. record.py lists the phases that a request goes through, and
stream.py builds the updates that the router gets.
"""
