import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest


class Ended(NamedTuple):
    """`status` is negative for a signal."""

    status: int
    text: str


@pytest.fixture(scope="session")
def server():
    if sys.platform != "linux":
        pytest.skip("needs Linux's limits on a process")
    command = [sys.executable, Path(__file__).with_name("server.py")]
    env = {key: value for key, value in os.environ.items() if key != "ANFOPT_TRACEBACK"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=env, **pipes) as process:
        yield process


@pytest.fixture
def capped(server, tmp_path):
    """Runs a command in a process of its own, with 1 GiB more memory and 20 s of CPU time."""

    def run(command, folder=tmp_path, **caps):
        request = {"args": command.split(), "folder": str(folder), **caps}
        print(json.dumps(request), file=server.stdin, flush=True)
        return Ended(*json.loads(server.stdout.readline()))

    return run
