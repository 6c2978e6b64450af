"""The teams and keys that are in force, which follow `--api-keys-file` as the file changes."""

import asyncio
import hashlib
import logging
from pathlib import Path

from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.router.teams.keys_file import parse_keys_file, read_keys_file
from kvrelay.router.teams.team import DEFAULT_TEAM, Team

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5
# How long a file that may be half-written must stay unchanged before the router uses it.
_UNFINISHED_WAIT_S = 5


class TeamDirectory:
    """Finds a key's team. Without `--api-keys-file`, the directory has only `DEFAULT_TEAM`."""

    def __init__(self, plan: RouterPlan) -> None:
        """Read the file for the first time. Raises `ConfigError` if the file is broken."""
        settings = plan.router
        self._other_secrets = {
            "--api-key": settings.api_key,
            "--admin-key": settings.admin_key,
            "--metrics-key": plan.access.metrics_key,
            "--cluster-secret": plan.access.cluster_secret,
        }
        self._path = None if settings.api_keys_file is None else Path(settings.api_keys_file)
        self._data_in_force = b""
        self._teams_by_key: dict[str, Team] = {}
        # Keys are looked up by SHA-256, so that timing cannot reveal how much of a guess is right.
        self._teams_by_digest: dict[bytes, Team] = {}
        self.file_is_broken = False  # If True, the keys of the last good file stay in force.
        # What the last poll read: the file's bytes, or the text of the error from reading the file.
        self._last_read: bytes | str = b""
        self._unchanged_s = 0.0  # For how long the polls have read `_last_read`.
        if self._path:
            self._last_read = data = read_keys_file(self._path)
            self._use(data, parse_keys_file(self._path, data, self._other_secrets))
        # The last value of `_last_read` that was put in force or logged as broken.
        self._last_handled: bytes | str = self._last_read

    @property
    def has_file(self) -> bool:
        return self._path is not None

    @property
    def teams(self) -> dict[str, Team]:
        """Every team that can send a request now, by name."""
        teams = {team.name: team for team in self._teams_by_key.values()}
        if not self._path or self._other_secrets["--api-key"]:
            teams[DEFAULT_TEAM.name] = DEFAULT_TEAM
        return teams

    def team_with_key(self, key: bytes) -> Team | None:
        """The team in the file that has `key`."""
        return self._teams_by_digest.get(hashlib.sha256(key).digest())

    def team_named(self, name: str | None) -> Team:
        """The team that the field `team` of an admin request names. None means `DEFAULT_TEAM`."""
        teams = self.teams
        if (team := teams.get(name or DEFAULT_TEAM.name)) is None:
            cause = "must name one of the teams, because each has its own cached pages"
            raise InvalidRequestError(f"team: {cause}: {', '.join(teams):.1000}", "team")
        return team

    async def watch(self) -> None:
        """Follow the file's changes until cancelled."""
        while self._path:
            await asyncio.sleep(POLL_INTERVAL_S)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        """Read the file, and act on a change once two polls in a row have read the same.

        Waiting for the second poll skips a half-written file, which may be valid YAML.
        """
        assert self._path
        contents: bytes | str
        try:
            contents = read_keys_file(self._path)
        except ConfigError as error:
            contents = str(error)
        if contents != self._last_read:
            self._last_read, self._unchanged_s = contents, 0.0
            return
        self._unchanged_s += POLL_INTERVAL_S
        if contents == self._last_handled:
            return
        try:
            if isinstance(contents, str):
                raise ConfigError(contents)
            teams_by_key = parse_keys_file(self._path, contents, self._other_secrets)
            self._check_not_truncated(contents, teams_by_key)
        except ConfigError as error:
            self.file_is_broken = True
            logger.error("the old API keys stay in force: %s", error)
        else:
            if self._unchanged_s < _UNFINISHED_WAIT_S and self._lacks_end(contents, teams_by_key):
                return
            self._use(contents, teams_by_key)
        self._last_handled = contents

    def _lacks_end(self, data: bytes, teams_by_key: dict[str, Team]) -> bool:
        """Whether the file lacks the old file's last team, or some of that team's lines.

        Either a script is still writing the file, or an operator has removed those lines on
        purpose. The router cannot tell which, so it delays the file and does not refuse it.
        """
        last_key, last_team = list(self._teams_by_key.items())[-1]
        if all(team.name != last_team.name for team in teams_by_key.values()):
            return True
        has_fewer_lines = len(data.splitlines()) < len(self._data_in_force.splitlines())
        return has_fewer_lines and teams_by_key.get(last_key) != last_team

    def _check_not_truncated(self, data: bytes, teams_by_key: dict[str, Team]) -> None:
        """Raise if the file seems to end in the middle of a line or key of the previous version.

        A full disk can truncate a file to valid YAML, in which a shortened key is easy to guess.
        """
        old, new = self._data_in_force.replace(b"\0", b""), data.replace(b"\0", b"")  # For UTF-16.
        if new.endswith(b"\n"):
            return
        ends_within_line = old.startswith(new) and old[len(new) : len(new) + 1] not in b"\r\n"
        last_key, lost_keys = list(teams_by_key)[-1], self._teams_by_key.keys() - teams_by_key
        if ends_within_line or any(key.startswith(last_key) for key in lost_keys):
            raise ConfigError(f"{self._path} seems cut short. If it is whole, add a final newline")

    def _use(self, data: bytes, teams_by_key: dict[str, Team]) -> None:
        """Put new keys in force. The dicts are replaced whole, as another thread reads them."""
        self._data_in_force, self._teams_by_key, self.file_is_broken = data, teams_by_key, False
        self._teams_by_digest = {
            hashlib.sha256(key.encode()).digest(): team for key, team in teams_by_key.items()
        }
        num_teams = len(set(teams_by_key.values()))
        logger.info("read the API keys of %d team(s) from %s", num_teams, self._path)
