"""vLLM's spellings of kvrelay's flags, so that an unknown flag's error can name the right one."""

from collections.abc import Collection

# Each table maps a flag of vLLM's to the advice, and then to the flags of ours that fill its `{}`.
_ALWAYS_ON = ("leave it out: that feature is always on",)
_SERVER_FLAGS: dict[str, tuple[str, ...]] = {
    "tensor-parallel-size": ("use {}", "tp-size"),
    "pipeline-parallel-size": ("use {}", "pp-size"),
    "enable-expert-parallel": ("use {}, with the value of {}", "ep-size", "tp-size"),
    "data-parallel-size": (
        "start several workers, as with `kvrelay serve --prefill N --decode N`",
    ),
    "distributed-executor-backend": ("use {} to spread over Ray's nodes", "multi-node"),
    "max-model-len": ("use {}", "context-length"),
    "gpu-memory-utilization": ("use {}, which leaves out activations", "mem-fraction-static"),
    "num-gpu-blocks-override": ("use {}, in tokens", "max-total-tokens"),
    "kv-cache-memory-bytes": ("use {}, in tokens", "max-total-tokens"),
    "block-size": ("use {}", "page-size"),
    "max-num-seqs": ("use {}", "max-running-requests"),
    "max-num-batched-tokens": ("use {}, which counts only prompt tokens", "chunked-prefill-size"),
    "enforce-eager": ("use {}", "disable-cuda-graph"),
    "async-scheduling": ("use {}, with on or off", "overlap-schedule"),
    "speculative-config": (
        "use {}, {} and {}",
        "speculative-algorithm",
        "speculative-draft-model-path",
        "speculative-num-draft-tokens",
    ),
    "spec-method": ("use {}", "speculative-algorithm"),
    "spec-model": ("use {}", "speculative-draft-model-path"),
    "spec-tokens": ("use {}", "speculative-num-draft-tokens"),
    "kv-transfer-config": ("use {}", "transfer-backend"),
    "kv-offloading-size": ("use {}, in tokens", "host-cache-tokens"),
    "kv-offloading-backend": ("use {} or {}", "host-cache-tokens", "storage-cache"),
    "enable-log-requests": ("use {}", "log-requests"),
    "disable-log-requests": ("leave it out: requests are logged only with {}", "log-requests"),
    "shutdown-timeout": ("use {}", "drain-timeout"),
    "model": ("give the model as the first argument, with no flag",),
    "enable-prefix-caching": _ALWAYS_ON,
    "enable-chunked-prefill": _ALWAYS_ON,
    "enable-auto-tool-choice": _ALWAYS_ON,
    "scheduling-policy": ("leave it out: a request's `priority` always counts",),
}
# The flags of `vllm bench serve`, `vllm chat` and `vllm run-batch`.
_CLIENT_FLAGS: dict[str, tuple[str, ...]] = {
    "base-url": ("use {}", "url"),
    "host": ("use {}", "url"),
    "port": ("use {}", "url"),
    "num-prompts": ("use {}", "num-requests"),
    "request-rate": ("use {}", "rate"),
    "max-concurrency": ("use {}", "concurrency"),
    "input-len": ("use {}", "input-tokens"),
    "output-len": ("use {}", "output-tokens"),
    "random-input-len": ("use {}", "input-tokens"),
    "random-output-len": ("use {}", "output-tokens"),
    "goodput": ("use {} and {}, in seconds", "ttft-target", "itl-target"),
    "system-prompt": ("use {}", "system"),
    "input-file": ("give the input as the first argument, and the results' file as {}", "output"),
    "output-file": ("use {}", "output"),
}
# vLLM's short forms, and the names that its earlier releases had.
_ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "sc": "speculative-config",
    "q": "quantization",
    "i": "input-file",
    "speculative-model": "spec-model",
    "num-speculative-tokens": "spec-tokens",
}
_MIN_ABBREVIATION_CHARS = 10  # vLLM takes a flag's first letters, as in `--tensor-parallel`.


def advice_for(spelling: str, known: Collection[str], dashes: str) -> str | None:
    """What to write in place of `spelling`, if vLLM spells a flag that way.

    `known` has the program's own flags, without their dashes. `dashes` goes before each name in
    the advice: two for a command line, and none for a config file.
    """
    # vLLM takes underscores for hyphens, and one key of a JSON flag after a dot.
    name = spelling.lstrip("-").partition(".")[0].replace("_", "-")
    name = _ALIASES.get(name, name)
    if name in known:
        return f"use {dashes}{name}" if name != spelling.lstrip("-") else None
    role, _, rest = name.partition("-")
    if role not in ("prefill", "decode"):
        role, rest = "", name.removeprefix("no-")
    if len(rest) >= _MIN_ABBREVIATION_CHARS:
        rest = next((flag for flag in _SERVER_FLAGS if flag.startswith(rest)), rest)
    if not (entry := _SERVER_FLAGS.get(rest) or _CLIENT_FLAGS.get(rest)):
        return None
    text, *ours = entry
    ours = [f"{role}-{flag}" if f"{role}-{flag}" in known else flag for flag in ours]
    advice = text.format(*(dashes + flag for flag in ours))
    if ours and ours[0] in known:
        return advice
    if rest in _CLIENT_FLAGS or "context-length" not in known:  # Every server has that flag.
        return None
    return f"{advice} (a flag of `kvrelay serve`, but not of this program)" if ours else advice
