"""From a request's body to a `ParsedRequest`: validation, limits, chat template, tokens, grammar.

Start at `parser.py`. `bodies.py` has the fields that clients may send, and `parsed.py` the result.
The `chat_*` files prepare a chat's prompt and the parsers of its replies.
"""
