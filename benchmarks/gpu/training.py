"""The training part of the run: `MODEL DEVICE FOLDER`. All engines share this process."""

import sys
from pathlib import Path

from anfopt.pipeline.arguments import default_device

from ..backward import ENGINES, measure, targets
from ..results import Target
from .running import found

_REHEARSAL_SCALE = 1 / 24

_ERROR = 0.05
"""Of the whole gradient's length. Rounding in TF32 moves many an activation across a ReLU's kink;
the tests hold gradients to 1e-9 in float64."""


def main(name: str, device: str, folder: str) -> None:
    device, judged = default_device(device), []
    is_rehearsal = device == "cpu"
    scale, steps = (_REHEARSAL_SCALE, 1) if is_rehearsal else (1, 2)
    for engine in ENGINES[:3] if is_rehearsal else ENGINES:
        got = measure(name, engine, scale, device, steps, Path(folder))
        judged += Target("error", got["error"], _ERROR), *targets(engine, got, device)
        found(engines={engine: got}, targets=[each.to_json() for each in judged])


if __name__ == "__main__":
    main(*sys.argv[1:])
