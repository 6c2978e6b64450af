"""Load generation for `kvrelay bench`, against any OpenAI endpoint.

Start at `synthetic.py`, which sends random prompts and summarizes the latencies. `traces.py` reads
a Mooncake trace, and `replay.py` sends one.
"""
