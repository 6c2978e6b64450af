"""Reads the quantized matrices of safetensors checkpoints.

Start at `registry.py`, which finds the quantized modules and picks each one's reader: `fp8.py`,
`compressed_integers.py`, `awq.py`, `gptq.py` or `mlx_affine.py`. A *module* is one matrix of the
model, such as "model.layers.0.mlp.up_proj". A reader checks a module's tensors through `module.py`,
and returns an `Fp8Matrix`, an `AffineMatrix` or the `IntegerMatrix` of `integer_matrix.py`.
`common/model/quantization.py` reads the configuration.
"""
