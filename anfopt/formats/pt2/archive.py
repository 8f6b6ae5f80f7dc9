"""The zip file around a serialized program."""

from __future__ import annotations

import io
import json
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...errors import AnfoptError, ModelError
from ...ir.limits import MAX_JSON_BYTES, most_inflated, require_few_nodes
from ...ops.foreign import resolve
from . import audit
from .schema import (
    CPU,
    DTYPE_CODES,
    DTYPES,
    SCHEMA_VERSION,
    STRIDED,
    Json,
    Program,
    graphs,
    objects,
    operator_of,
)

MODEL = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"
SAMPLES = "data/sample_inputs/model.pt"
ARCHIVE_VERSION = "0"

_CHUNK = 1 << 24
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@contextmanager
def reported(place: object) -> Iterator[None]:
    """Turn whatever a malformed program raises into a ModelError that names `place`."""
    try:
        yield
    except AnfoptError as error:
        raise ModelError(f"{place}: {error}") from error
    except OSError as error:
        raise ModelError(f"cannot read {place}: {error.strerror or error}") from error
    except (*_DAMAGE, EOFError, zipfile.BadZipFile, zipfile.zlib.error) as error:  # type: ignore[attr-defined]
        detail = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise ModelError(f"{place} is damaged ({detail})") from error


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    with reported(path), path.open("rb") as file:
        start = file.read(4)
        if not start:
            raise ModelError("the file is empty")
        if not zipfile.is_zipfile(file):
            if start.startswith(b"PK"):
                raise ModelError("the file is truncated: the end of its zip archive is missing")
            kinds = {b"\x08": "an ONNX model", b"\x80": "a pickle", b"vers": "a Git LFS pointer"}
            like = [f"; it looks like {v}" for k, v in kinds.items() if start.startswith(k)]
            raise ModelError(f"not an archive from torch.export.save{''.join(like)}")
        with zipfile.ZipFile(file) as members:
            require_plausible(members, os.fstat(file.fileno()).st_size, "it")
            yield Archive(members)


def require_plausible(members: zipfile.ZipFile, size: int, subject: str) -> None:
    """Refuse, without inflating it, a zip file of `size` bytes that claims to hold far more."""
    infos = members.infolist()
    if any(i.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for i in infos):
        raise ModelError(f"{subject} is compressed by a method other than deflate")
    if (total := sum(info.file_size for info in infos)) > most_inflated(size):
        raise ModelError(
            f"{subject} would inflate from {size:,} bytes to {total:,}, over the limit of "
            f"{most_inflated(size):,}; if that is right, store it without compression"
        )


class Archive:
    """An open `.pt2`. Records are named as torch names them, without the top folder."""

    def __init__(self, members: zipfile.ZipFile) -> None:
        self._members = members
        files = [info for info in members.infolist() if not info.is_dir()]
        self.records = {info.filename.partition("/")[2]: info for info in files}
        if "archive_format" not in self.records:
            raise ModelError(self._foreign_kind())
        if len({name.lower() for name in self.records}) != len(files):
            raise ModelError("the archive holds a record twice")
        if (version := self.read("archive_version").decode()) != ARCHIVE_VERSION:
            raise ModelError(f"it has archive version {version}; anfopt reads {ARCHIVE_VERSION}")
        if "byteorder" in self.records and self.read("byteorder").decode() != sys.byteorder:
            raise ModelError("it was written on a machine of another byte order")

    def _foreign_kind(self) -> str:
        if "serialized_exported_program.json" in self._members.namelist():
            return "it is in the format of torch 2.7 or earlier; export it again"
        kind = "a zip file of something else"
        if "data.pkl" in self.records:
            scripted = "constants.pkl" in self.records
            kind = "a TorchScript model" if scripted else "a checkpoint from torch.save"
        return f"it is {kind}, not an archive from torch.export.save"

    def _open(self, name: str) -> Any:
        if name not in self.records:
            raise ModelError(f"the archive lacks its record {name!r}")
        info = self.records[name]
        if info.CRC == 0:  # torch can be told to write no checksums
            del info.CRC
            try:
                return self._members.open(info)
            finally:
                info.CRC = 0
        return self._members.open(info)

    def read(self, name: str) -> bytes:
        with self._open(name) as record:
            size = self.records[name].file_size
            if name.endswith(".json") and size > MAX_JSON_BYTES:
                raise ModelError(f"its record {name!r} is larger than {MAX_JSON_BYTES >> 30} GiB")
            data: bytes = record.read(size)  # with no size, it inflates before it cuts
        if data.startswith(b"PK\x03\x04") and zipfile.is_zipfile(inner := io.BytesIO(data)):
            stored = self.records[name].compress_size
            require_plausible(zipfile.ZipFile(inner), stored, f"its record {name!r}")
        return data

    def _bytes(self, name: str) -> torch.Tensor:
        with self._open(name) as record:
            data = torch.empty(self.records[name].file_size, dtype=torch.uint8, device="cpu")
            view = data.numpy().data
            done = sum(record.readinto(view[i : i + _CHUNK]) for i in range(0, len(view), _CHUNK))
        if done != len(view):
            raise ModelError(f"its record {name!r} is cut short")
        return data

    def program(self, trust: bool) -> Program:
        """The program, with every tensor on the CPU."""
        compiled = any(name.startswith("data/aotinductor/") for name in self.records)
        if MODEL not in self.records:
            kind = "only code compiled by AOTInductor" if compiled else "no program named 'model'"
            raise ModelError(f"it holds {kind}; anfopt needs the output of torch.export.save")
        model = json.loads(self.read(MODEL))
        _check_version(model)
        nested = graphs(model["graph_module"]["graph"])
        require_few_nodes(sum(len(graph["nodes"]) for graph in nested))
        for graph in nested:
            for node in graph["nodes"]:
                if node["target"] != "torch.ops.higher_order.with_effects":
                    resolve(*operator_of(node["target"]))
                for item in node["inputs"]:
                    if "as_operator" in item["arg"]:
                        resolve(*operator_of(item["arg"]["as_operator"]))
        if not trust:
            hazard = "it holds code compiled by AOTInductor" if compiled else None
            if hazard := hazard or next(self._hazards(model), None):
                raise ModelError(
                    f"loading it could run any code: {hazard}. "
                    "If you trust where it came from, pass --trust (trust=True in Python)"
                )
        return Program(on_cpu(model), self._tensors(WEIGHTS) | self._tensors(CONSTANTS))

    def _hazards(self, model: Json) -> Iterator[str]:
        for name, info in self.records.items():
            if name.startswith("models/") and name != MODEL:
                yield f"it holds a second program, {name!r}"
            pickled = name.endswith(".pt") and name.startswith("data/") and info.file_size
            if pickled and (hazard := audit.pickle_hazard(self.read(name))):
                yield f"its record {name!r} needs {hazard}"
        for config in (WEIGHTS, CONSTANTS):
            for name, payload in self._payloads(config).items():
                if payload["use_pickle"] or "_obj_" in payload["path_name"]:
                    yield f"{name!r} needs unrestricted pickle"
        yield from audit.program_hazards(model)

    def _payloads(self, config: str) -> Json:
        return dict(json.loads(self.read(config))["config"]) if config in self.records else {}

    def _tensors(self, config: str) -> dict[str, torch.Tensor]:
        folder = config.rpartition("/")[0]
        found: dict[str, Any] = {}
        if config not in self.records:  # torch 2.8 pickled all tensors together
            found = self._unpickled(f"{folder}/model.pt")
        storages: dict[str, torch.Tensor] = {}
        for name, payload in self._payloads(config).items():
            record, meta = f"{folder}/{payload['path_name']}", payload["tensor_meta"]
            if meta is None:
                raise ModelError(f"{name!r} is a custom object, which anfopt does not support")
            if payload["use_pickle"]:
                found[name] = self._unpickled(record)
                continue
            if record not in storages:
                storages[record] = self._bytes(record)
            sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
            dtype = DTYPES[meta["dtype"]]
            if 0 in sizes:
                found[name] = torch.empty(sizes, dtype=dtype, device="cpu")
            elif not len(storages[record]):
                raise ModelError(f"{name!r} has no data: the model was exported without weights")
            else:
                offset = meta["storage_offset"]["as_int"]
                found[name] = storages[record].view(dtype).as_strided(sizes, strides, offset)
        return {name: plain_tensor(name, value) for name, value in found.items()}

    def _unpickled(self, name: str) -> Any:
        """Only for records that the audit passed, or that the user trusts."""
        data = self.read(name)
        restricted = audit.pickle_hazard(data) is None
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=restricted)
        except Exception as error:
            raise ModelError(f"cannot unpickle its record {name!r}: {error}") from error


def plain_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise ModelError(f"{name!r} is a {type(value).__name__}; anfopt takes only plain tensors")
    if value.layout != torch.strided or value.is_meta:
        raise ModelError(f"{name!r} is sparse or has no data; anfopt takes only plain tensors")
    return value.detach().cpu()


def _check_version(model: Json) -> None:
    version = model["schema_version"]
    if version["major"] != SCHEMA_VERSION["major"]:
        from torch._export.serde.schema import SCHEMA_VERSION as supported

        raise ModelError(
            f"it has schema version {version['major']}.{version['minor']} "
            f"(from torch {model.get('torch_version')}), but torch {torch.__version__} here has "
            f"schema version {supported[0]}.{supported[1]}; export it again with this torch"
        )


def on_cpu(model: Json) -> Json:
    """Make every device that a program names the CPU."""
    for graph in graphs(model["graph_module"]["graph"]):
        for meta in graph["tensor_values"].values():
            meta["device"] = CPU
        for node in graph["nodes"]:
            if node["target"].endswith(".wrap_with_autocast"):
                node["inputs"][0]["arg"] = {"as_string": "cpu"}
            for item in objects([i["arg"] for i in node["inputs"] if "as_graph" not in i["arg"]]):
                if "as_device" in item:
                    item["as_device"] = CPU
    return model


def tensor_meta(dtype: torch.dtype, sizes: list[Json], strides: list[Json], offset: int) -> Json:
    return {
        "dtype": DTYPE_CODES[dtype],
        "sizes": sizes,
        "requires_grad": False,
        "device": CPU,
        "strides": strides,
        "storage_offset": {"as_int": offset},
        "layout": STRIDED,
    }


def pack(tensors: Mapping[str, torch.Tensor]) -> tuple[Json, dict[str, torch.Tensor]]:
    """The weights' table and their records. Views share a record where that is smaller."""
    groups: dict[tuple[int, torch.dtype], dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), {})[name] = tensor
    table: Json = {}
    records: dict[str, torch.Tensor] = {}
    for views in groups.values():
        whole = next(iter(views.values())).untyped_storage().nbytes()
        shared = sum(view.nbytes for view in views.values()) > whole
        record = ""
        for name, view in views.items():
            if not shared and (view.nbytes < whole or not view.is_contiguous()):
                view = view.clone(memory_format=torch.contiguous_format)
            if not (shared and record):
                record = f"weight_{len(records)}"
                records[f"data/weights/{record}"] = view
            sizes, strides = ([{"as_int": n} for n in ns] for ns in (view.shape, view.stride()))
            table[name] = {
                "path_name": record,
                "is_param": False,
                "use_pickle": False,
                "tensor_meta": tensor_meta(view.dtype, sizes, strides, int(view.storage_offset())),
            }
    return {"config": table}, records


def write_records(path: Path, records: Mapping[str, bytes | torch.Tensor]) -> None:
    """Write an archive. A tensor stands for its whole storage."""
    header = {"archive_format": b"pt2", "archive_version": ARCHIVE_VERSION.encode()}
    header |= {"byteorder": sys.byteorder.encode(), ".data/version": b"6\n"}
    with zipfile.ZipFile(path, "w") as members:
        for name, data in {**header, **records}.items():
            info = zipfile.ZipInfo(f"model/{name}")
            if isinstance(data, torch.Tensor):
                flat = torch.empty(0, dtype=torch.uint8, device="cpu").set_(data.untyped_storage())
                members.writestr(info, flat.numpy().data)
            else:
                members.writestr(info, data, zipfile.ZIP_DEFLATED, 1)
