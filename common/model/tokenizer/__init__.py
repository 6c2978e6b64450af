"""A model's tokenizer, as transformers' `AutoTokenizer` understands the model's folder.

`auto.py` loads the tokenizer for the router. `definition.py` gives the same tokens and ids to
workers, which need them for grammars and do not import transformers. `chat_template.py` and
`end_tokens.py` find what `AutoTokenizer` does not look for.
"""
