"""A reader for each model family: a `read_config` that turns `config.json` into a `ModelConfig`.

Start at `mistral.py`, a short example. Each reader fills in the defaults that transformers has for
its family, calls `base.read_decoder_config`, and then sets what is special to the family.
`../registry.py` lists the readers, and `engine/models/` has the families' layers.
"""
