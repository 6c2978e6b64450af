"""The `kvrelay` and `kvrelay-router` commands.

Start at `main.py`. Each subcommand of `kvrelay` is a file in `commands/`, and `router.py` is
`kvrelay-router`. The commands only parse flags and print: `cluster/` and `drills/` do the work.
"""
