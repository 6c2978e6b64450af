"""Another engine's HTTP server as a decode worker: vLLM, SGLang or llama-server.

The router sends such a *server* token ids and reads token ids, so chat templates, tool calls, stop
strings and the APIs stay the router's own. A server computes its own prompts.

Start at `worker.py`, which implements the `Worker` protocol, and `stream.py`, which runs one job.
`engines/` has one file for each engine's routes and JSON.
"""
