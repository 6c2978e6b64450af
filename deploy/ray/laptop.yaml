# One worker of each role, on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill: 1
decode: 1
