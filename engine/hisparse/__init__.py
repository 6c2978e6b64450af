"""HiSparse: KV stays in host memory, and the device holds what each step attends to."""
