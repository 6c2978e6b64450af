"""Reads the quantized matrices of safetensors checkpoints.

Start at `registry.py`, which finds the quantized modules and picks each one's reader: `fp8.py`,
`compressed_integers.py`, `awq.py` or `gptq.py`. A reader checks a module's tensors through
`module.py`, and returns an `Fp8Matrix` or the `IntegerMatrix` of `integer_matrix.py`.
`common/model/quantization.py` reads the configuration.
"""
