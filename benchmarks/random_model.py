"""Saves a model of about 2B random weights, for benchmarks of families whose weights are too large.

The model has SmolLM2's tokenizer and vocabulary. llama.cpp's converter can turn it into GGUF.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.harness import MODEL, new_parser

# By `model_type`.
SHAPES: dict[str, dict[str, Any]] = {
    # The matrices of Qwen3-30B-A3B, with 6 of its 48 layers, and 4 of 64 experts for its 8 of 128.
    "qwen3_moe": {
        "hidden_size": 2048,
        "num_hidden_layers": 6,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    # The layers of Qwen3.5-2B.
    "qwen3_5_text": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_type": "default", "mrope_section": [11, 11, 10]},
    },
}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model_type", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        args.model_type, **SHAPES[args.model_type], **vocabulary
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    print(f"Saved {model.num_parameters() / 1e9:.2f}B weights in {args.folder}")


if __name__ == "__main__":
    main()
