"""Nodes for the recorder."""

from types import SimpleNamespace

from kvrelay.cache.hashing import page_digests, root_digest

ROOT = SimpleNamespace(parent=None, digests=[b"a root's digest is never published"])


def node(key, parent=ROOT, salt=None):
    """No tree of ours: the recorder must need nothing but these four attributes."""
    previous = root_digest(salt) if parent is ROOT else parent.digests[-1]
    key = list(key)
    digests = page_digests(key, 4, previous)
    return SimpleNamespace(parent=parent, key=key, digests=digests, cache_salt=salt)
