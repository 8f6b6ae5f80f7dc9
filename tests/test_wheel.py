"""What an installed anfopt consists of."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from anfopt.runtime.cpu.native import building

ROOT = Path(__file__).parent.parent
HOMES = {"anfopt": "anfopt", "passes": "anfopt/passes"}
NATIVE = "anfopt/runtime/cpu/native"


def build(kind, source, compiler):
    """As a build environment would, which has no torch."""
    code = "import sys; sys.modules['torch'] = None; from setuptools import build_meta\n"
    code += f"build_meta.build_{kind}('dist')"
    variables = os.environ | {"CXX": compiler}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=source, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (made,) = (source / "dist").iterdir()
    return made


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """And what a wheel must hold. It is built from a copy, where no build has left a list."""
    source = tmp_path_factory.mktemp("source")
    for top in HOMES:
        unwanted = shutil.ignore_patterns("__pycache__", ".*", "*.so")
        shutil.copytree(ROOT / top, source / top, ignore=unwanted)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    wanted = {
        f"{home}/{path.relative_to(source / top).as_posix()}"
        for top, home in HOMES.items()
        for path in (source / top).rglob("*")
        if path.is_file()
    }
    assert {"anfopt/py.typed", "anfopt/passes/__init__.py"} <= wanted
    return build("sdist", source, "c++"), wanted


def wheel_from(sdist, folder, compiler):
    """Returns its name and its files, which are unpacked into `folder`."""
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    with zipfile.ZipFile(wheel := build("wheel", source, compiler)) as archive:
        archive.extractall(folder)
        return wheel.name, {name for name in archive.namelist() if ".dist-info/" not in name}


def test_the_wheel_holds_every_module_data_file_and_library_and_nothing_else(sdist, tmp_path):
    archive, wanted = sdist
    name, held = wheel_from(archive, tmp_path, "c++ -O0")
    libraries = {f"{NATIVE}/{v.file_name}": v for v in building.Compiler.find().variants()}
    assert libraries and held == wanted | libraries.keys()
    assert all(building.is_current(v, tmp_path / file) for file, v in libraries.items())
    assert "-py3-none-" in name and not name.endswith("-any.whl")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "c++ -include no-such-header"])
def test_without_a_working_compiler_the_wheel_lacks_only_the_libraries(compiler, sdist, tmp_path):
    archive, wanted = sdist
    assert wheel_from(archive, tmp_path, compiler)[1] == wanted
