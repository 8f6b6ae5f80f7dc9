"""Runs parts, each in a process of its own with a time limit, and keeps what they found."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

FINDINGS = "ANFOPT_FINDINGS"
"""The variable that names the file in which a part leaves what it finds."""

_LEAST_SHARE = 1 / 4
"""Of its limit, a part is sure of this share, however long those before it take."""
_LOG_CHARACTERS = 6000
_POLL_SECONDS = 0.05


class Part(NamedTuple):
    """`arguments` are those of Python."""

    name: str
    arguments: Sequence[str]


class Stage(NamedTuple):
    """`parts` that have `seconds` together, and of which `width` run at a time."""

    parts: Sequence[Part]
    seconds: float
    width: int = 1


def found(**findings: Any) -> None:
    """In a part. What it has found is kept even if it then crashes. A dict adds to the last."""
    with open(os.environ[FINDINGS], "a") as file:
        print(json.dumps(findings), file=file)


def write_whole(path: Path, data: object) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n")
    temporary.replace(path)


class Runner:
    """`records` has each part's status and findings. `changed` gets its name at each new status."""

    def __init__(
        self,
        stages: Sequence[Stage],
        folder: Path,
        environment: Mapping[str, str],
        changed: Callable[[str], None],
    ) -> None:
        self._stages, self._folder = stages, folder
        self._environment, self._changed = environment, changed
        self.records: dict[str, dict[str, Any]] = {
            part.name: {"status": "not run"} for stage in stages for part in stage.parts
        }

    def run(self, deadline: float) -> None:
        """Ends by this time of the monotonic clock."""
        for number, stage in enumerate(self._stages):
            promised = [_LEAST_SHARE * later.seconds for later in self._stages[number:]]
            left = deadline - time.monotonic()
            allowed = max(left - sum(promised[1:]), left * promised[0] / sum(promised))
            self._run(stage, time.monotonic() + min(stage.seconds, allowed))

    def _run(self, stage: Stage, end: float) -> None:
        waiting, running = list(stage.parts), dict[str, _Process]()
        try:
            while (waiting or running) and time.monotonic() < end:
                if waiting and len(running) < stage.width:
                    part = waiting.pop(0)
                    self._note(part.name, {"status": "running"})
                    files = self._folder / f"part{list(self.records).index(part.name)}"
                    running[part.name] = _Process(part, files, self._environment)
                time.sleep(_POLL_SECONDS)
                for name in [name for name, each in running.items() if each.has_ended()]:
                    self._note(name, running.pop(name).finish("crashed"))
        finally:
            why = "timed out" if time.monotonic() >= end else "interrupted"
            ended = {name: each.finish(why) for name, each in running.items()}
            for name, record in ended.items():
                self._note(name, record)

    def _note(self, name: str, record: dict[str, Any]) -> None:
        self.records[name] = record
        self._changed(name)


class _Process:
    def __init__(self, part: Part, folder: Path, environment: Mapping[str, str]) -> None:
        folder.mkdir()
        self._findings, self._log = folder / "findings", folder / "log"
        self._findings.touch()
        self._start = time.monotonic()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *part.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**environment, FINDINGS: str(self._findings)},
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def finish(self, if_killed: str) -> dict[str, Any]:
        """End it, and all that it started. Its record has its log, unless all went well."""
        code = self._process.poll()
        self._kill()
        status = "ok" if code == 0 else "failed" if code and code > 0 else if_killed
        record = {"status": status, "elapsed": round(time.monotonic() - self._start, 1)}
        for line in self._findings.read_text().split("\n")[:-1]:  # the last may be cut short
            for key, value in json.loads(line, parse_constant=str).items():
                record[key] = record.get(key, {}) | value if isinstance(value, dict) else value
        if code != 0:
            log = self._log.read_text(errors="replace")[-_LOG_CHARACTERS:]
            record |= {"exit": code, "log": log.splitlines()}
        return record

    def _kill(self) -> None:
        if not self.has_ended():
            with contextlib.suppress(psutil.Error):  # ranks have sessions of their own
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver that hangs holds it
            self._process.wait(1)
