"""For each model family, which modules from `engine/layers/` make up a layer.

Start at `base.py` for the contract, and `llama.py` for the plainest family. Each family's module
has a `LAYERS` constant. `common/model/registry.py` lists the families, and `common/model/families/`
reads their config.json.
"""
