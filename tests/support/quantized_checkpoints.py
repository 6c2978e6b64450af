"""Tiny quantized safetensors checkpoints, whose bytes come from the formats' own libraries.

compressed-tensors writes its checkpoints while the tests run. The other libraries are heavy or
outdated, so their tensors are checked in: `write_packed.py` beside those tensors says how.
"""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import Model, save_tokenizer
from tests.support.needs import need_module

PACKED_FOLDER = Path(__file__).parents[1] / "engine/quantization/checkpoints/packed"
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
MATRICES = {
    "model.layers.0.self_attn.q_proj": (64, 64),
    "model.layers.0.self_attn.k_proj": (32, 64),
    "model.layers.0.self_attn.v_proj": (32, 64),
    "model.layers.0.self_attn.o_proj": (64, 64),
    "model.layers.0.mlp.gate_proj": (160, 64),
    "model.layers.0.mlp.up_proj": (160, 64),
    "model.layers.0.mlp.down_proj": (64, 160),
}
DOWN = "model.layers.0.mlp.down_proj"


@dataclass(frozen=True)
class Packed:
    """How the matrices in one file of `PACKED_FOLDER` are quantized."""

    config: dict
    bits: int
    group_size: int
    zero_points: range
    is_reordered: bool = False


def _gptq(bits, group_size, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, **more}


def compressed_config(weights, format="pack-quantized", **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **more}


PACKED = {
    "awq": Packed(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, 4, 32, range(16)
    ),
    # The down projection's last group is short.
    "gptq": Packed(_gptq(4, 64, sym=True), 4, 64, range(8, 9)),
    "gptq_8_bits": Packed(_gptq(8, -1, sym=False, desc_act=True), 8, -1, range(1, 256)),
    "gptq_act_order": Packed(_gptq(4, 32, sym=False, desc_act=True), 4, 32, range(1, 16), True),
    "gptq_v2": Packed(_gptq(4, 32, sym=False, checkpoint_format="gptq_v2"), 4, 32, range(16)),
    "compressed_act_order": Packed(
        compressed_config({"num_bits": 4, "group_size": 32, "actorder": "group"}),
        *(4, 32, range(8, 9), True),
    ),
}


def draw_matrix(case, module):
    """Float32 weights that the format holds exactly, and their scales, zero points and groups."""
    packed, (outputs, inputs) = PACKED[case], MATRICES[module]
    random = np.random.RandomState(zlib.crc32(f"{case} {module}".encode()))  # Frozen by numpy.
    groups = np.arange(inputs) // (packed.group_size if packed.group_size > 0 else inputs)
    if packed.is_reordered:
        groups = random.permutation(groups)
    grid = outputs, groups.max() + 1
    scales = random.randint(64, 256, grid) / 2 ** (9 + packed.bits)
    zero_points = random.randint(packed.zero_points.start, packed.zero_points.stop, grid)
    codes = random.randint(0, 1 << packed.bits, (outputs, inputs))
    weight = scales[:, groups] * (codes - zero_points[:, groups])
    floats = (torch.tensor(array, dtype=torch.float32) for array in (weight, scales, zero_points))
    return *floats, torch.tensor(groups, dtype=torch.int32)


@dataclass(frozen=True)
class QuantizedModel:
    folder: Path
    dequantized: Model  # The same model with float32 weights, for transformers.

    @property
    def tensors(self):
        return load_file(self.folder / "model.safetensors", backend="pread")

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())["quantization_config"]

    def edited(self, folder, tensors=None, **config):
        """A copy with other `tensors` and keys of config.json. A tensor of None is removed."""
        return QuantizedModel(_copy(self.folder, folder, tensors or {}, config), self.dequantized)


def _copy(source, folder, changed_tensors, changed_config):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors", backend="pread") | changed_tensors
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | changed_config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def packed_model(tiny, root, case):
    """The model whose matrices are those of one file in `PACKED_FOLDER`."""
    source = tiny(**SHAPE).folder
    weights = {f"{module}.weight": draw_matrix(case, module)[0] for module in MATRICES}
    tensors = dict.fromkeys(weights) | load_file(PACKED_FOLDER / f"{case}.safetensors")
    folder = _copy(source, root / case, tensors, {"quantization_config": PACKED[case].config})
    return QuantizedModel(folder, Model(_copy(source, root / f"{case}-float32", weights, {})))


def compressed_model(source, folder, groups, ignore=("lm_head",), dtype=torch.bfloat16):
    """Quantize the model `source` with compressed-tensors, and dequantize it again."""
    need_module("compressed_tensors", "dev")
    from compressed_tensors import ModelCompressor, quantization

    model = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=dtype)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    save_tokenizer(folder)
    if len(groups) == 1:
        options = transformers.CompressedTensorsConfig(dequantize=True)
        return with_transformers_weights(source, folder, options)
    # transformers fails to dequantize several groups, so compressed-tensors does that itself.
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data = parameter.data.float()
    compressor.decompress_model(model)
    return _with_weights(source, folder, model.state_dict())


def _calibrate(module):
    """Set scales and zero points from the least and greatest weight that each one covers."""
    from compressed_tensors.quantization.utils import calculate_qparams

    how, weight = module.quantization_scheme.weights, module.weight.data
    tile = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, how.group_size),
        "block": how.block_structure,
    }[how.strategy]
    least, greatest = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None].float(), tile, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    scales, zero_points = calculate_qparams(least, greatest, how)
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zero_points.view_as(module.weight_zero_point))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(3.0)  # If this were applied, every output would change.


def with_transformers_weights(source, folder, options):
    """The checkpoint in `folder`, and the weights that transformers dequantizes it to."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    # transformers rounds each weight to its scale's dtype, so it gets the scales as float32.
    tensors = QuantizedModel(folder, None).tensors
    scales = {name: tensor.float() for name, tensor in tensors.items() if "_scale" in name}
    widened = _copy(folder, folder.with_name(f"{folder.name}-widened"), scales, {})
    model = load(widened, dtype=torch.float32, quantization_config=options)
    return _with_weights(source, folder, model.state_dict())


def _with_weights(source, folder, weights):
    """A plain model gets the dequantized `weights`, since it does not quantize activations."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    plain.save_pretrained(dequantized := folder.with_name(f"{folder.name}-float32"))
    return QuantizedModel(folder, Model(dequantized))
