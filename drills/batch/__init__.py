"""`kvrelay batch`, which runs a file of requests in OpenAI's batch format on a live cluster.

Start at `sender.py`. `input_file.py` reads the requests into the `Ledger`, a temporary SQLite
database that tracks which lines still lack a result. `output_file.py` owns the file of results,
which is the only state that outlives a run.
"""
