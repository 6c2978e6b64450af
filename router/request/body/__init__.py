"""The fields that clients may send, and their limits. Start at `bodies.py`."""
