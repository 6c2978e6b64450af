"""From a request's body to a `ParsedRequest`. Start at `parser.py`; `parsed.py` has the result.

    body/      the fields that clients may send, and their limits
    prompt/    the chat template and the tokenizer
    grammar/   the grammar that binds the answer

`chat_output.py` sets up the parsers of a chat's replies, and `model_defaults.py` reads the model's
own sampling defaults.
"""
