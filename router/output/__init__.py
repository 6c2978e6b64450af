"""From a choice's tokens to its thoughts, text, logprobs and tool calls.

*Thoughts* are a model's reasoning, as in `<think>` tags. The *answer* is the rest of its output.

Start at `choice_output.py`, which passes each token through the detokenizer, the reasoning parser,
the stop strings and the tool-call parser. The results are the deltas of `delta.py`, which api/
formats for the client. Both parsers read their text through `text_reader.py`.
"""
