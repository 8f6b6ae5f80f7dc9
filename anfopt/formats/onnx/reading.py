"""From a `.onnx` file to a graph, or to a session of ONNX Runtime."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError

from ...errors import InputError, IRError, ModelError, ShapeError
from ...ir import FuncGraph, items_of, verify
from ...ir.limits import MAX_DEPTH, MAX_NODES, MAX_ONNX_BYTES, require_few_nodes
from ...signature import structure
from ...signature.model import Signature
from ...support.files import read_at_most
from . import embedded, session
from .assertions import require_none_failed
from .axes import separate_axes
from .decode import declare_types, decode
from .external import Store, tensors_in
from .header import KEY, header_of, opsets_of
from .inlining import inlined
from .noise import seed
from .simplify import simplify
from .upgrade import upgrade

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@contextmanager
def _opened(path: Path) -> Iterator[tuple[onnx.ModelProto, Store]]:
    try:
        data = read_at_most(path, MAX_ONNX_BYTES)
        if data is None:
            raise ModelError("it is larger than 2 GiB, the most that protobuf allows")
        model = onnx.ModelProto.FromString(data)
        del data
        if not model.graph.output or not model.opset_import:
            raise ModelError("it is not an ONNX model: it has no outputs or no opset")
        if (opset := opsets_of(model).get("", 0)) > onnx.defs.onnx_opset_version():
            known = onnx.defs.onnx_opset_version()
            raise ModelError(f"it has opset {opset}; onnx {onnx.__version__} knows up to {known}")
        require_few_nodes(_node_count(model))
        yield model, Store(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        causes = "it is not an ONNX model, or is cut short, or its subgraphs nest too deeply"
        raise ModelError(f"cannot read {path}: {causes}") from error
    except (ModelError, IRError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: it is malformed ({error!r})") from error


def _node_count(model: onnx.ModelProto) -> int:
    """With functions put in at each call, as ONNX's shape inference and its runtimes do."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def size_of(key: tuple[str, str, str], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ModelError(f"its functions call themselves, or nest more than {MAX_DEPTH} deep")
        return count(functions[key].node, depth)

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        total = len(nodes)
        for node in nodes:
            if total > MAX_NODES:
                break
            total += sum(count(a.g.node, depth) for a in node.attribute if a.HasField("g"))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                total += size_of(key, depth + 1)
        return total

    return count(model.graph.node, 0)


def read(path: Path) -> FuncGraph:
    with _opened(path) as (model, store):
        for function in model.functions:
            store.inline(function)
        graph = embedded.read(model, store)
        if graph is None:
            graph = _imported(inlined(model), store)
        else:
            graph.attrs[KEY] = header_of(model)
        Signature.of(graph)
        return graph


def _imported(model: onnx.ModelProto, store: Store) -> FuncGraph:
    unread = upgrade(model)
    header = header_of(model)  # with the axes as the file names them
    header |= {"unread": unread} if unread else {}
    declared = separate_axes(model.graph)
    declare_types(model)
    graph = simplify(decode(model, store))
    names = [info.name for info in model.graph.output]
    graph.attrs["signature"] = Signature(
        graph.parameters,
        structure.call_of(len(graph.parameters)),
        structure.tuple_of([None] * len(names))
        if len(items_of(graph.output.abstract)) > 1
        else None,
        [parameter.name for parameter in graph.parameters],
        hints=dict.fromkeys(_batch_symbols(graph), 2),
        names=names,
        declared=declared,
    ).to_json()
    graph.attrs[KEY] = header
    verify(graph)
    return graph


def _batch_symbols(graph: FuncGraph) -> list[str]:
    """The symbols of first axes. Made-up inputs keep them small."""
    shapes: list[Any] = [getattr(p.abstract, "shape", None) or () for p in graph.parameters]
    return [s[0] for s in shapes if len(s) > 1 and isinstance(s[0], str) and s[0].isidentifier()]


def refined(graph: FuncGraph) -> FuncGraph:
    """After inputs were fixed: with the shapes that follow, and the primitives that need them."""
    try:
        graph = simplify(graph)
        require_none_failed(graph)
    except ShapeError as error:
        raise InputError(f"the model cannot take these sizes: {error}") from error
    return graph


def runner(path: Path, *, rewrites: bool = True) -> Callable[[Sequence[Any]], list[Any]]:
    """The file as ONNX Runtime runs it on the CPU: default options, and as many threads as torch.

    Random operators are seeded by their names, so that two forms of a model can be compared.
    """
    with _opened(path) as (model, store):
        for tensor in tensors_in(model):
            if tensor.external_data:
                store.bytes_of(tensor)
        graph = embedded.read(model, store)
        fixed = Signature.of(graph).constants if graph else {}
        skipped = {i for i, p in enumerate(graph.parameters if graph else ()) if p.name in fixed}
        model = inlined(model)
        seeded = model.SerializeToString() if seed(model) else None
    del model, graph
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if not rewrites:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if seeded:
        options.add_session_config_entry(_DATA_FOLDER, os.path.dirname(os.path.abspath(path)))
    run = session.start(seeded or str(path), str(path), options)
    return lambda flat: run([x for i, x in enumerate(flat) if i not in skipped])
