"""Translates the metadata of each of llama.cpp's architectures into the keys of `config.json`.

Each `read_` function gets the file's keys and the configuration that all architectures share, and
returns the keys that its architecture adds or replaces. `../config.py` lists the functions.
*The converter* is llama.cpp's convert_hf_to_gguf.py.
"""
