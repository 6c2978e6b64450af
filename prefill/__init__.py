"""The prefill role: computes a prompt's KV and sends it to a decode worker. It never samples.

Start at `PrefillRole.step` in role.py.
"""
