"""Lays a checkout out as an installed package, with no installer."""

import importlib.util
import os
import shutil
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def environment(site: Path) -> dict[str, str]:
    """That of processes which find this checkout's anfopt, copied to `site`, before any other."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / folder, site.joinpath(*package.split(".")))
    metadata = site / f"{project['name']}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    path = filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")])
    # Without a safe path, the checkout's own `anfopt`, which has no `passes`, would come first.
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():  # or each part would compile it
        variables |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(site / "bytecode")}
    return variables
