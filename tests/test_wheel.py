"""What an installed anfopt consists of."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_module_and_data_file_and_nothing_else(tmp_path):
    """It is built from a copy, where no earlier build has left a list of files."""
    source, homes = tmp_path / "source", {"anfopt": "anfopt", "passes": "anfopt/passes"}
    for top in homes:
        shutil.copytree(
            ROOT / top, source / top, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    wanted = {
        f"{home}/{path.relative_to(source / top).as_posix()}"
        for top, home in homes.items()
        for path in (source / top).rglob("*")
        if path.is_file()
    }
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    done = subprocess.run([sys.executable, "-c", build], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == wanted
    assert {"anfopt/py.typed", "anfopt/passes/__init__.py"} <= held
