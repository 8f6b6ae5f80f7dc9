"""Torch's guards name an input by its path in the call; a Signature's name it by its parameter."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from ...errors import ModelError
from ...ir import AbstractTensor, Parameter
from ...ir.symbolic import is_computable, value_of
from ...signature import structure
from ...signature.model import Signature
from ...signature.structure import Tree
from .expressions import replaced, translated

_LAYOUT = ("._base", ".stride(", ".storage_offset(")


def read_guards(code: Sequence[str], signature: Signature) -> list[str]:
    """The guards that the fixed extents leave open. Raises ModelError for one that is unclear."""
    extents = signature.extents
    fixed = {name: size for name, size in extents.items() if isinstance(size, int)}
    guards: dict[str, None] = {}
    for text in dict.fromkeys(code):
        guard = translated(text, lambda node: _extent(node, signature))
        if not is_computable(guard, extents):
            advice = (
                "it tests the memory layout of an example input; export with contiguous ones"
                if any(word in text for word in _LAYOUT)
                else "export the model with fixed sizes"
            )
            raise ModelError(f"anfopt cannot check the guard {text[:200]!r}: {advice}")
        if not value_of(guard, fixed):
            guards[guard] = None
    return list(guards)


def _extent(node: ast.expr, signature: Signature) -> str | None:
    """anfopt's name for the extent or the integer input that `node` reads, if it reads one."""
    match node:
        case ast.Subscript(ast.Call(ast.Attribute(source, "size"), []), ast.Constant(int(axis))):
            found = _input(source, signature)
            return f"{found.name}.shape[{axis}]" if found else None
    found = _input(node, signature)
    if found is None or isinstance(found.abstract, AbstractTensor):
        return None
    if found.name in signature.constants:
        return repr(signature.constants[found.name])
    return f"{found.name}.shape[0]"


def _input(node: ast.expr, signature: Signature) -> Parameter | None:
    """The input at a path such as `L['batch']['image']`."""
    steps: list[Any] = []
    while not isinstance(node, ast.Name):
        match node:
            case ast.Subscript(node, ast.Constant(step)) | ast.Attribute(node, step):
                steps.insert(0, step)
            case ast.Subscript(node, ast.UnaryOp(ast.USub(), ast.Constant(int(number)))):
                steps.insert(0, -number)
            case _:
                return None
    if node.id != "L" or not steps:
        return None
    arguments, (name, *rest) = _arguments(signature), steps
    if name not in arguments and rest:
        index, *rest = rest
        if name == "flat_args":  # a strict export counts the flat inputs
            return dict(enumerate(signature.parameters)).get(index) if not rest else None
        # An item of `*args` is listed as `args_0`, and one of `**kwargs` by its key.
        name = f"{name}_{index}" if isinstance(index, int) else index
    if name not in arguments:
        return None
    tree, first = arguments[name]
    leaf = _leaf(tree, rest)
    return None if leaf is None else signature.parameters[first + leaf]


def _arguments(signature: Signature) -> dict[str, tuple[Tree, int]]:
    """For each argument of a call, its tree and the place of its first leaf in the flat inputs."""
    positional, keyword = signature.inputs["children"]
    count = len(positional["children"])
    names = signature.arg_names[:count] or [f"arg_{i}" for i in range(count)]
    trees = [*positional["children"], *keyword["children"]]
    arguments, first = {}, 0
    for name, tree in zip([*names, *(structure.keys_of(keyword) or ())], trees, strict=True):
        arguments[name] = tree, first
        first += len(structure.paths(tree))
    return arguments


def _leaf(tree: Tree, steps: Sequence[Any]) -> int | None:
    """The place among the leaves of `tree` that keys or positions lead to."""
    place = 0
    for step in steps:
        if tree is None:
            return None
        keys, children = structure.keys_of(tree) or [], tree["children"]
        index = keys.index(step) if step in keys else step
        if index not in range(len(children)):
            return None
        place += sum(len(structure.paths(child)) for child in children[:index])
        tree = children[index]
    return place if tree is None else None


def plain_tree(tree: Tree) -> Tree:
    """`tree` with a tuple for each container that a guard or a safe pickle cannot spell."""
    if tree is None:
        return None
    children = [plain_tree(child) for child in tree["children"]]
    keys = structure.keys_of(tree) or ()
    quotable = all(isinstance(key, int | str) and not set(str(key)) & set("'\"\\") for key in keys)
    if tree["type"] in structure.PLAIN_TYPES and quotable:
        return tree | {"children": children}
    return structure.tuple_of(children)


def write_guards(signature: Signature) -> list[str]:
    """Torch's spelling, for sample inputs that are nested as `plain_tree` nests them."""
    names = {}
    for argument, (tree, first) in _arguments(signature).items():
        for place, path in enumerate(structure.paths(plain_tree(tree)), first):
            parameter = signature.parameters[place]
            source = "L" + "".join(f"[{step!r}]" for step in (argument, *path))
            if isinstance(parameter.abstract, AbstractTensor):
                for axis in range(len(parameter.abstract.shape or ())):
                    names[f"{parameter.name}.shape[{axis}]"] = f"{source}.size()[{axis}]"
            else:
                names[f"{parameter.name}.shape[0]"] = source
    extents = signature.extents.items()
    names |= {
        dim: names[extent] for extent, dim in extents if isinstance(dim, str) and dim.isidentifier()
    }
    for guard in signature.guards:
        if not is_computable(guard, names):
            raise ModelError(f"a .pt2 cannot hold the guard {guard[:200]!r}")
    return [replaced(guard, names) for guard in signature.guards]
