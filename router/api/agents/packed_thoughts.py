"""Thoughts as the opaque string that a client sends back without reading it.

That string is the `signature` of the Messages API, and the `encrypted_content` of the Responses
API. It is base64, not encryption: the client may read the same thoughts in plain text.
"""

import base64

_PREFIX = "kvrelay:"


def pack_thoughts(thoughts: str) -> str:
    return _PREFIX + base64.b64encode(thoughts.encode()).decode()


def unpack_thoughts(packed: str | None) -> str:
    """The thoughts in `packed`. Empty if another server wrote the string."""
    if not packed or not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
