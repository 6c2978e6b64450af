"""Installs the example plug-ins: the transfer backend `files` and the store `sqlite://FILE`."""

import os
import shutil
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "compatibility" / "release_2a77580"


def install_plug_ins(folder, store="sqlite_store:SqliteStore"):
    """Installs both into `folder`. Returns the environment of a program that finds them there."""
    (metadata := folder / "plug_ins-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plug-ins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[kvrelay.transfer_backends]\nfiles = plug_in:start\n[kvrelay.stores]\nsqlite = {store}\n"
    )
    for module in ("plug_in.py", "sqlite_store.py"):
        shutil.copy(RELEASE / module, folder)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
