"""The modules that models are made of, each holding one tensor-parallel rank's weights.

Start at `decoder.py`: a layer is a *mixer* (attention, Mamba-2 or Gated DeltaNet, which looks at
earlier tokens) and an MLP, which may be a mixture of experts. `paged_kv.py` connects the mixers to
the KV pools for one step. Nothing here knows a model family: `engine/models/` chooses among these
modules, and `engine/kernels/` does their work.
"""
