"""The secret that role binaries share when the operator gives none."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.common.security.secret_file import machine_secret


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def test_programs_that_start_together_share_one_private_file(home):
    with ThreadPoolExecutor(16) as pool:
        [secret] = set(pool.map(lambda _: machine_secret(), range(16)))
    [file] = (home / ".local/state/kvrelay").iterdir()
    assert (file.read_text(), file.stat().st_mode & 0o777) == (secret, 0o600)
    file.unlink()
    assert machine_secret() != secret


@pytest.mark.parametrize("odd_home", ["/dev/null", "/proc/none", "relative"])
def test_an_account_without_a_usable_home_keeps_its_secret_in_tmp(home, monkeypatch, odd_home):
    monkeypatch.setenv("HOME", odd_home)
    secret = machine_secret()
    assert (home.parent / f"tmp/kvrelay-{os.geteuid()}/cluster-secret").read_text() == secret
    assert machine_secret() == secret


def test_a_state_folder_that_cannot_be_written_gets_an_error_with_the_remedy(home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    with pytest.raises(ConfigError, match=r"/dev/null.*XDG_STATE_HOME.*--cluster-secret"):
        machine_secret()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.chmod(0o644), "other accounts have access"),
        (lambda file: file.parent.chmod(0o777), "other accounts have access"),
        (lambda file: file.write_bytes(b""), "is damaged"),
        (lambda file: file.write_bytes(b"\xff" * 1000), "is damaged"),
        (lambda file: file.symlink_to(file.rename(file.with_name("other"))), "no link"),
    ],
)
def test_a_file_that_is_damaged_or_not_private_is_refused(home, spoil, message):
    machine_secret()
    spoil(home / ".local/state/kvrelay/cluster-secret")
    with pytest.raises(ConfigError, match=message):
        machine_secret()


def test_a_folder_of_another_account_is_refused(home, monkeypatch):
    machine_secret()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match="a folder that you own"):
        machine_secret()
