"""From a choice's tokens to its text, logprobs and tool calls.

Start at `choice_output.py`, which passes each token through the detokenizer, the stop strings and
the tool-call parser. Its results are the deltas of `delta.py`, which api/ formats for the client.
"""
