"""Measures the peak memory of one rank while it loads its share of a model. Linux only.

The peak is compared with the rank's weights, plus 10%, plus the checkpoint's largest tensor.
"""

import math
import os
import re
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.harness import new_parser, print_table
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.files import weight_files
from kvrelay.common.model.memory_fit import weight_bytes
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.engine.backends.choose import backend_for
from kvrelay.engine.memory.cache_groups import CacheGroupLayout
from kvrelay.engine.model_parts import load_layers, weight_loader
from kvrelay.engine.parallel.communicator import Communicator
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.weights.open import open_checkpoint


def memory_bytes(field: str) -> int:
    [kib] = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{os.getpid()}/status").read_text())
    return int(kib) * 1024


def largest_tensor_bytes(source: ModelSource) -> int:
    """Of the layers' tensors. A safetensors checkpoint is taken to have 16-bit weights."""
    if source.gguf:
        tensors = [item for file in source.gguf.files for item in file.tensors.items()]
        return max(info.num_bytes for name, info in tensors if name.startswith("blk."))
    sizes = []
    for path in weight_files(source.folder):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if ".layers." in name]  # noqa: SIM118
            sizes += [2 * math.prod(file.get_slice(name).get_shape()) for name in names]
    return max(sizes)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument(
        "--tp-size", type=int, default=2, help="at least 2; the last rank is loaded"
    )
    parser.add_argument("--ep-size", type=int, default=1)
    args = parser.parse_args()
    source, rank = open_model(ModelSettings(args.model)), args.tp_size - 1
    settings = EngineSettings(dtype="bfloat16", tp_size=args.tp_size, ep_size=args.ep_size)
    config, backend = source.config, backend_for(torch.device("cpu"))
    dense = DenseMethod(backend.kernels(settings, "bfloat16", 1), torch.bfloat16, backend.device)
    shard = shard_for_rank(config, settings, rank)

    before = memory_bytes("VmRSS")
    checkpoint = open_checkpoint(source, dense.dtype, backend.device)
    loader = weight_loader(config, shard, checkpoint, dense, None)
    layers = load_layers(loader, CacheGroupLayout(config, 16, "float16"), Communicator())
    peak = memory_bytes("VmHWM") - before

    share, tensor = (
        weight_bytes(source, settings, [rank], on_cpu=True),
        largest_tensor_bytes(source),
    )
    sizes = {
        f"The rank's share of {len(layers)} layers": share,
        "The largest tensor": tensor,
        "The share, 10% and that tensor": 1.1 * share + tensor,
        "Peak memory, beyond that before loading": peak,
    }
    print_table([source.name, "MB"], [[name, f"{size / 1e6:.0f}"] for name, size in sizes.items()])


if __name__ == "__main__":
    main()
