"""A team: the clients that share an API key, limits and cached pages."""

from dataclasses import dataclass

_SALT_PREFIX = "kvrelay-team:"


@dataclass(frozen=True)
class Team:
    """One entry of `--api-keys-file`, without its keys. A limit of None is no limit."""

    name: str
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    # Teams share cached pages only if their namespaces are equal. A namespace has no "/".
    cache_namespace: str = ""

    def cache_salt(self, client_salt: str) -> str:
        """The salt that workers get: the client's `cache_salt`, prefixed with the namespace.

        No `client_salt` can produce a salt of another namespace. The default team's salt is left
        as it is unless it imitates the prefix. So even the clients of a router that has no
        `--api-keys-file` cannot reach a team's pages in shared workers or storage.
        """
        if not self.cache_namespace and not client_salt.startswith(_SALT_PREFIX):
            return client_salt
        return f"{_SALT_PREFIX}{self.cache_namespace}/{client_salt}"


# The team of a request that has `--api-key`, or that needs no key.
DEFAULT_TEAM = Team("default")
