"""What a keys file means, and that no error about a keys file quotes the file."""

import codecs
import os
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.common.errors import ConfigError
from kvrelay.router.teams.keys_file import MAX_FILE_BYTES, parse_keys_file, read_keys_file
from kvrelay.router.teams.team import DEFAULT_TEAM, Team

FILE = """\
# Two teams.
search:
  key: 0123
  max-concurrent-requests: 8
  tokens_per_minute: 100_000

café:
  key: [old-key, "#new-key"]
  shared-cache: docs
"""
ROUTERS_KEYS = {"--api-key": "SECRET-api", "--admin-key": None}
CAFE = Team("café", cache_namespace="shared:docs")
TEAMS = {"0123": Team("search", 8, 100_000, "own:search"), "old-key": CAFE, "#new-key": CAFE}


def parse(data):
    data = data.encode() if isinstance(data, str) else data
    return parse_keys_file(Path("f"), data, ROUTERS_KEYS)


@pytest.mark.parametrize(
    "data",
    [
        FILE,
        FILE.replace("\n", "\r\n"),
        FILE.rstrip(),
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.encode("utf-16"),
    ],
    ids=["plain", "crlf", "no final newline", "bom", "utf-16"],
)
def test_a_file_means_the_same_however_it_was_saved(data):
    assert parse(data) == TEAMS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "f names no team"),
        ("{}", "f names no team"),
        ("- SECRET", "f names no team"),
        ("SECRET: search", "f:1: a team's name must be followed by its fields"),
        ("a:\n  key:SECRET", "f:1: a team's name must be followed by its fields"),
        ("a: {key:SECRET}", "f:1: a team has no such field. Use key, "),
        ("a:\n  key: SECRET\n  token-per-minute: 1", "f:3: .* Did you mean tokens-per-minute?"),
        ("a: {tokens-per-minute: 1}", "f:1: this team has no key"),
        ("a:\n  key: #SECRET", "f:2: a value is missing"),
        ("a:\n  key: &SECRET", "f:2: a value is missing"),
        ("a:\n  key: !SECRET x", "f:2: a value is missing"),
        ("a:\n  key: *SECRET", "f:2: it is not YAML"),
        ("a:\n\tkey: SECRET", "f:2: it is not YAML"),
        ("a: {key: SECRET\0}", "f is not YAML"),
        (r'a: {key: "SECRET\U00999999"}', "f is not YAML"),
        (r'a: {key: "SECRET\Uffffffff"}', "f is not YAML"),
        ("a: " + "[" * 5000, "f is not YAML"),
        ("a: {key: ''}", "f:1: a key must have"),
        ("a: {key: SECRET\xa0}", "f:1: a key must have"),
        ("a: {key: []}", "f:1: this must be a single value"),
        ("a: {key: SECRET}\nb: {key: SECRET}", "f:2: this key must differ from the key on line 1"),
        ("a: {key: SECRET-api}", "f:1: this key must differ from --api-key"),
        ("SECRET: {key: x}\nSECRET: {key: y}", "f:2: this name is on line 1 already"),
        ("a:\n  key: SECRET\n  key: y", "f:3: this name is on line 2 already"),
        ("SECRET/x: {key: x}", "f:1: a team's name must have"),
        ("default: {key: SECRET}", "f:1: default is the name of --api-key's team"),
        *(
            (f"a: {{key: x, tokens-per-minute: {limit}}}", "f:1: a limit must be a whole number")
            for limit in ("0", "-1", "1.5", "'1,000'", "true", "SECRET", "9" * 5000)
        ),
        ("a: {key: x, shared-cache: False}", "f:1: shared-cache takes a name"),
        ("a: {key: x, shared-cache: SECRET/x}", "f:1: the name of a shared cache must have"),
        ("".join(f"t{n}: 1\n" for n in range(1025)), "over 1024 teams"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_by_its_line_and_never_quoted(text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        parse(text)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@given(
    st.integers(0, len(FILE)), st.integers(0, 4), st.text(":-#&*![]{}'\"\n\t ,?|>%@`", max_size=3)
)
def test_a_damaged_file_is_read_or_refused_without_its_keys(at, num_deleted, inserted):
    try:
        teams = parse(FILE[:at] + inserted + FILE[at + num_deleted :])
    except ConfigError as error:
        shown = "".join(traceback.format_exception(error))
        assert not [key for key in TEAMS if key in shown]
    else:
        assert teams
        assert all(key and team.cache_namespace for key, team in teams.items())


def test_only_a_regular_file_of_limited_size_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").write_bytes(b"#" * (MAX_FILE_BYTES + 1))
    for name, message in {"pipe": "not a regular", "large": "over 1 MiB", "x": "No such"}.items():
        with pytest.raises(ConfigError, match=message):
            read_keys_file(tmp_path / name)


@given(st.lists(st.sampled_from(["", "/", "a", "own:a", "kvrelay-team:"]), max_size=4).map("".join))
def test_no_client_salt_reaches_the_pages_of_another_namespace(salt):
    file = "a: {key: 1}\naa: {key: 2}\nb: {key: 3, shared-cache: a}"
    teams = [DEFAULT_TEAM, *parse(file).values()]
    assert len({team.cache_salt(salt) for team in teams}) == len(teams)
    for victim in teams:
        target = victim.cache_salt(salt)
        guesses = {salt, *(target[start:] for start in range(len(target) + 1))}
        reached = [(t, guess) for t in teams for guess in guesses if t.cache_salt(guess) == target]
        assert reached == [(victim, salt)]


def test_without_teams_a_salt_stays_as_it_is_so_stored_pages_still_match():
    assert [DEFAULT_TEAM.cache_salt(salt) for salt in ("", "tenant")] == ["", "tenant"]
