"""The settings of every kvrelay program, and how users give them.

Start at `settings.py`, which declares each setting once, as a dataclass field. `flags.py` makes
flags of the fields, and `config_file.py` reads the same flags from YAML. `exposure.py` refuses
settings that would expose a socket to unauthenticated callers.
"""
