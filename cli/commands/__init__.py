"""One module for each subcommand of `kvrelay`, named after it.

A module has `add_arguments(parser)` and `run(args)`, and its docstring is the subcommand's help
text. `cli/main.py` lists the modules.
"""
