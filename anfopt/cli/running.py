"""`anfopt run`."""

from __future__ import annotations

import tokenize
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import formats
from ..api import default_device, optimize, unfixed_inputs, with_shapes
from ..engines import require_present, tuned_runner
from ..errors import InputError
from ..files import replacing
from ..ir import AbstractScalar, AbstractTensor, FuncGraph, Parameter
from ..measure import moved
from ..signature import Signature
from ..suggest import did_you_mean
from .optimizing import print_refusals
from .options import Plan
from .paths import require_writable
from .terminal import complain, progress, say


def run_file(
    model: Path, files: Mapping[str, str], output: Path, plan: Plan, *, trust: bool
) -> None:
    keywords, device = plan.keywords(), default_device(plan.device)
    require_present(device)
    require_writable(output, (".npz", ".npy"))
    with progress() as step:
        step(f"Reading {model}")
        graph = with_shapes(formats.load(model, trust=trust), keywords.pop("shape"))
        names = Signature.of(graph).output_names
        if output.suffix.lower() == ".npy" and len(names) != 1:
            raise InputError(f"the model has {len(names)} outputs: write them to an .npz file")
        inputs = _read_inputs(graph, files)
        if plan != Plan():
            step("Planning")
            given = dict(zip((p.name for p in graph.parameters), inputs, strict=True))
            shape = {name: given[name].shape for name in unfixed_inputs(graph)}
            result = optimize(graph, shape=shape, **keywords)
            print_refusals(result.report, complain)
            graph = result.graph
        step("Running")
        with torch.no_grad():
            outputs = moved(tuned_runner(graph, device)(inputs), "cpu")
        step(f"Writing {output}")
        arrays: dict[str, np.ndarray[Any, Any]] = {}
        for name, value in zip(names, outputs, strict=True):
            while name in arrays:
                name += "_"
            if value is not None:
                arrays[name] = _array(value)
        _write(arrays, output)
    for name, array in arrays.items():
        say(f"{name}: {array.dtype} {'x'.join(map(str, array.shape)) or 'scalar'}")
    say(f"Wrote {output}")


def _read_inputs(graph: FuncGraph, files: Mapping[str, str]) -> list[Any]:
    """The flat inputs, checked against the graph. Those fixed at export need no file."""
    named = [p for p in graph.parameters if isinstance(p.abstract, AbstractTensor | AbstractScalar)]
    names = [parameter.name for parameter in named]
    for name in files:
        if name not in names:
            hint = did_you_mean(name, names) or f"; its inputs are {', '.join(names)}"
            raise InputError(f"the model has no input {name!r}{hint}")
    signature = Signature.of(graph)
    needed = [name for name in names if name not in signature.constants]
    if missing := [f"--input {name}=FILE.npy" for name in needed if name not in files]:
        raise InputError(f"an input is missing: pass {' '.join(missing)}")
    inputs = [
        _read(p, files[p.name]) if p.name in files else signature.constants.get(p.name)
        for p in graph.parameters
    ]
    signature.check(inputs)
    return inputs


def _read(parameter: Parameter, path: str) -> Any:
    place = f"input {parameter.name!r}: cannot read {path}"
    try:
        with Path(path).expanduser().open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), "C", copy=False))
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or error}") from error
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(f"{place}: it is not a whole .npy file of numbers ({error})") from error
    if isinstance(parameter.abstract, AbstractScalar):
        if tensor.numel() != 1:
            raise InputError(f"input {parameter.name!r} is one number, but {path} holds more")
        return tensor.item()
    widened = parameter.tensor.dtype == torch.bfloat16 and tensor.dtype == torch.float32
    return tensor.bfloat16() if widened else tensor  # NumPy has no bfloat16


def _array(value: Any) -> np.ndarray[Any, Any]:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _write(arrays: Mapping[str, np.ndarray[Any, Any]], path: Path) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".npy":
            (only,) = arrays.values()
            np.save(file, only, allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take some names as options
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
