"""The teams of `--api-keys-file`: whose key a request has, and whether the request may enter.

    team.py          one team's name and limits, and the salt that keeps its cached pages apart
    keys_file.py     the format of the file
    directory.py     the keys in force, read again when the file changes
    admission.py     the limits on concurrent requests, and the teams' shares of a full router
    token_budget.py  the limit on tokens per minute

A router without the file has one team, `DEFAULT_TEAM`. Start reading at admission.py.
"""
