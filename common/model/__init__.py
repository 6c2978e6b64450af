"""What every process knows about the served model, without torch and without its weights.

Start at `source.py`, whose `open_model` finds a model and reads its `config.json` into the
`ModelConfig` of `config.py`. `registry.py` lists the supported families, and `families/` has each
one's reader. `quantization.py` reads how the weights are quantized. `gguf/` opens GGUF files.
`sharding.py` and `hisparse.py` work out what a worker's flags mean for the model.
"""
