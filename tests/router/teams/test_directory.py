"""The keys follow their file, and a file that is broken or unfinished changes no key."""

import pytest

from kvrelay.common.config.settings import ModelSettings, RouterPlan, RouterSettings
from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.router.teams.directory import POLL_INTERVAL_S, TeamDirectory

FILE = "a:\n  key: key-of-a\n  tokens-per-minute: 5000\nb:\n  key: key-of-b\n"


def open_directory(path, **settings):
    router = RouterSettings(api_keys_file=str(path), **settings)
    return TeamDirectory(RouterPlan(ModelSettings("m"), router=router))


def owners(directory, *keys, after_s=5):
    """The name of each key's team, once the file has been as it is for `after_s`."""
    for _ in range(1 + int(after_s / POLL_INTERVAL_S)):
        directory.poll()
    return [team and team.name for team in (directory.team_with_key(k.encode()) for k in keys)]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys.yaml").write_text(FILE)
    return tmp_path / "keys.yaml"


def test_a_changed_key_replaces_the_old_one(path):
    directory = open_directory(path)
    path.write_text(FILE.replace("key-of-b", "key-of-c"))
    assert owners(directory, "key-of-a", "key-of-b", "key-of-c", "", after_s=0.5) == [
        "a",
        None,
        "b",
        None,
    ]


@pytest.mark.parametrize("end", ["\n", ""])
def test_the_last_team_can_be_removed(path, end):
    directory = open_directory(path)
    path.write_text(FILE.partition("\nb:")[0] + end)
    assert owners(directory, "key-of-a", "key-of-b") == ["a", None]


def test_the_swap_of_a_kubernetes_volume_is_a_change(tmp_path):
    for version, key in (("v1", "one"), ("v2", "two")):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(f"a: {{key: {key}}}")
    (tmp_path / "..data").symlink_to("v1")
    (tmp_path / "keys").symlink_to("..data/keys")
    directory = open_directory(tmp_path / "keys")
    (tmp_path / "..new").symlink_to("v2")
    (tmp_path / "..new").replace(tmp_path / "..data")
    assert owners(directory, "one", "two") == [None, "a"]


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "# none\n",
        "a: {key: key-of-a",
        "a: {key: key-of-admins}",
        "c: {key: x}\nb:\n  key: k",
    ],
)
def test_a_broken_file_is_logged_once_and_leaves_the_old_keys(path, text, caplog):
    directory = open_directory(path, admin_key="key-of-admins")
    path.unlink() if text is None else path.write_text(text)
    for _ in range(2):
        assert owners(directory, "key-of-a", "key-of-b") == ["a", "b"]
    assert directory.file_is_broken
    assert caplog.text.count("the old API keys stay in force") == 1
    assert "key-of" not in caplog.text
    path.write_text(FILE)
    assert (owners(directory, "key-of-a"), directory.file_is_broken) == (["a"], False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_that_stays_cut_within_any_line_leaves_the_old_keys(path, encoding):
    path.write_text(FILE, encoding)
    directory = open_directory(path)
    for length in range(1, len(FILE)):
        if "\n" not in FILE[length - 1 : length + 1]:
            path.write_text(FILE[:length], encoding)
            assert owners(directory, "key-of-a", "key-of-b") == ["a", "b"], FILE[:length]


def test_a_file_that_is_still_growing_is_not_used(path):
    directory = open_directory(path)
    for length in range(len(FILE) + 1):
        path.write_text(FILE[:length])
        directory.poll()
        assert directory.team_with_key(b"key-of-b")


def test_a_script_that_pauses_between_lines_costs_no_team_its_key_or_its_limit(path):
    path.write_text(whole := FILE + "  max-concurrent-requests: 4\n")
    directory = open_directory(path)
    lines = whole.replace("key-of-a", "new-of-a").splitlines(keepends=True)
    for count in range(len(lines)):
        path.write_text("".join(lines[:count]))
        assert owners(directory, "key-of-a", "key-of-b", after_s=4) == ["a", "b"], count
        assert directory.team_with_key(b"key-of-b").max_concurrent_requests == 4
    path.write_text("".join(lines))
    assert owners(directory, "new-of-a", "key-of-b", after_s=0.5) == ["a", "b"]


def test_a_team_before_the_last_is_removed_without_delay(path):
    directory = open_directory(path)
    path.write_text(FILE[FILE.index("b:") :])
    assert owners(directory, "key-of-a", "key-of-b", after_s=0.5) == [None, "b"]


def test_a_router_does_not_start_without_a_good_file(path):
    path.write_text("")
    for name in (path, path.with_name("missing"), ""):
        with pytest.raises(ConfigError):
            open_directory(name)


def test_an_operator_must_name_a_team_unless_there_is_a_default_one(path):
    assert open_directory(path, api_key="k").team_named(None).name == "default"
    directory = open_directory(path)
    assert directory.team_named("b").name == "b"
    for name in (None, "c"):
        with pytest.raises(InvalidRequestError, match=r"must name one of the teams.*: a, b"):
            directory.team_named(name)
