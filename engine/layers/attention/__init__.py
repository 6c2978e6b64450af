"""Attention layers: the mixer in `mixer.py`, and a file for each variant of its projections.

Start at `mixer.py` and `grouped_query.py`. `Kernels.attention` does the attention itself, except
for latent attention, which `latent.py` builds on `SparseKernels`. That protocol also has
DeepSeek-V3's dense kernel, `attend_pages`.
"""
