"""The temporary folder of a private Ray."""

import sys

from kvrelay.cluster.ray_setup.temporary_home import temporary_home
from tests.support.programs import Program

OWNER = """
import pathlib, signal, sys
from kvrelay.cluster.ray_setup.temporary_home import temporary_home
with temporary_home(pathlib.Path(sys.argv[1])) as home:
    (home / "session/logs").mkdir(parents=True)
    print("made", home, flush=True)
    signal.pause()
"""


def test_a_folder_stays_while_its_server_lives_and_goes_at_the_first_start_after_a_kill(tmp_path):
    with Program(sys.executable, "-P", "-c", OWNER, tmp_path) as owner:
        folder = tmp_path / owner.wait_for_log(r"made (\S+)\n")[1]
        with temporary_home(tmp_path):
            assert (folder / "session/logs").is_dir()
        owner.kill()
    assert list(tmp_path.iterdir()) == [folder]
    with temporary_home(tmp_path) as home:
        assert list(tmp_path.iterdir()) == [home]
    assert not list(tmp_path.iterdir())


def test_a_folder_that_kvrelay_did_not_make_is_left_alone(tmp_path):
    for path in ("kv-notes/todo.txt", "elsewhere/kvrelay.lock"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).touch()
    (tmp_path / "kv-link").symlink_to("elsewhere")
    (tmp_path / "kv-file").touch()
    before = set(tmp_path.rglob("*"))
    with temporary_home(tmp_path):
        pass
    assert set(tmp_path.rglob("*")) == before
