"""Opens a GGUF file, llama.cpp's format, as if it were a Hugging Face model folder.

Start at `model.py`. `header.py` parses one file, and `parts.py` gathers the parts of a split model.
`config.py` with `architectures/`, `tokenizer.py` and `tensor_names.py` translate llama.cpp's terms
into transformers'. `tokenizer_folder.py` caches the tokenizer's files. `hub.py` finds the files of
a name such as `maker/model:Q4_K_M`.
"""
