"""`.ci/run` starts two `./run` commands at once, which must not refuse each other."""

import fcntl
import hashlib
import shutil
import subprocess
import sys

from tests.support.programs import ROOT


def test_only_a_command_that_must_install_is_refused_while_the_lock_is_held(tmp_path):
    root = tmp_path.resolve()
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, root)
    (root / ".venv/bin").mkdir(parents=True)
    (root / ".venv/bin/python").touch()
    digest = hashlib.sha256(bytes(root) + (root / "pyproject.toml").read_bytes()).hexdigest()
    (root / ".venv/run.stamp").write_text(f"{digest} dev")

    def setup(extra):
        command = [sys.executable, root / "run", "setup", extra]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    with (root / ".venv/run.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert setup("dev").returncode == 0
        assert "another ./run is installing" in setup("nixl").stderr
