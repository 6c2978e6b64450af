"""From a request's constraints and tools to a grammar for llguidance. Start at `builder.py`."""
