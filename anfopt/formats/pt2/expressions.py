"""Torch's size expressions and guards, to and from those of `anfopt.ir.symbolic`."""

from __future__ import annotations

import ast
import copy
import functools
import re
from collections.abc import Callable, Mapping

from ...errors import ModelError
from ...ir.symbolic import FUNCTIONS, parsed, value_of

_INFIX: dict[str, type[ast.operator]] = {
    "Add": ast.Add,
    "Mul": ast.Mult,
    "CleanDiv": ast.FloorDiv,
    "FloorDiv": ast.FloorDiv,
    "Mod": ast.Mod,
    "PythonMod": ast.Mod,
}
_OTHERS = re.compile(r"(OpaqueUnaryFn|BitwiseFn)_[a-z0-9_]+|[LR]Shift|Piecewise|ExprCondPair|Xor")
_GUARD_CALLS = re.compile(rf"len|math\.\w+|torch\._?sym_\w+|{_OTHERS.pattern}")
_REFERENCES = (ast.Name, ast.Subscript, ast.Attribute, ast.Call)
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_NUMBER = re.compile(r"[-+0-9.e]+")


@functools.lru_cache(maxsize=4096)
def from_sympy(text: str) -> str:
    """The plain form of sympy's `srepr`. Raises ModelError unless it is only arithmetic."""

    def convert(node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(value=int() | float()) | ast.Name():
                return node
            case ast.UnaryOp(ast.USub(), operand):
                return ast.UnaryOp(ast.USub(), convert(operand))
            case ast.BinOp(left, op, right):
                return ast.BinOp(convert(left), op, convert(right))
            case ast.Call(ast.Name(name), args, keywords) if all(
                isinstance(k.value, ast.Constant) and isinstance(k.value.value, int)
                for k in keywords
            ):
                match name, args:
                    case "Symbol", [ast.Constant(str(symbol))] if _NAME.fullmatch(symbol):
                        return ast.Name(symbol)
                    case "Float", [ast.Constant(str(number))] if _NUMBER.fullmatch(number):
                        return ast.Constant(float(number))
                    case "Integer", [value]:
                        return convert(value)
                    case _, [_, *_] if name in _INFIX:
                        op = _INFIX[name]()
                        return functools.reduce(lambda a, b: _joined(a, op, b), map(convert, args))
                if name in FUNCTIONS or _OTHERS.fullmatch(name):
                    return ast.Call(ast.Name(name), [convert(arg) for arg in args], [])
        raise ModelError(f"the size expression {text[:80]!r} is more than arithmetic")

    return _unparsed(convert(parsed(text)))


def _joined(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.Add) and isinstance(right, ast.UnaryOp):
        return ast.BinOp(left, ast.Sub(), right.operand)
    return ast.BinOp(left, op, right)


def _unparsed(node: ast.AST) -> str:
    return ast.unparse(node).replace(" * ", "*")


def to_sympy(text: str, rename: Callable[[str], str]) -> str:
    """Text for torch's loader, with each symbol renamed and given its assumptions."""

    def convert(node: ast.expr) -> str:
        match node:
            case ast.Constant(value=int() | float()):
                return repr(node.value)
            case ast.Name("true" | "false" | "oo" | "int_oo" as name):
                return name
            case ast.Name(name):
                name = rename(name)
                kinds = {"s": "positive=True, integer=True", "u": "integer=True"}
                return f"Symbol('{name}', {kinds.get(name[0], 'real=True')})"
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{convert(operand)})"
            case ast.BinOp(left, op, right):
                forms = {
                    ast.Add: "({} + {})",
                    ast.Sub: "({} - {})",
                    ast.Mult: "({}*{})",
                    ast.FloorDiv: "FloorDiv({}, {})",
                    ast.Mod: "PythonMod({}, {})",
                }
                if form := forms.get(type(op)):
                    return form.format(convert(left), convert(right))
            case ast.Call(ast.Name(name), args) if name in FUNCTIONS or _OTHERS.fullmatch(name):
                return f"{name}({', '.join(map(convert, args))})"
        raise ModelError(f"the size expression {text[:80]!r} is more than arithmetic")

    return convert(parsed(text))


def translated(text: str, spelled: Callable[[ast.expr], object]) -> str:
    """An expression with other text for each outermost part whose spelling is not None."""

    class Translator(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            found = spelled(node) if isinstance(node, _REFERENCES) else None
            return self.generic_visit(node) if found is None else parsed(str(found))

    return _unparsed(Translator().visit(copy.deepcopy(parsed(text))))


def replaced(text: str, parts: Mapping[str, object]) -> str:
    """An expression with other text in place of the names and subscripts that `parts` lists."""
    return translated(text, lambda node: parts.get(ast.unparse(node)))


def substituted(text: str, known: Mapping[str, int]) -> int | str:
    """An extent with the known symbols put in: a number, if that decides it."""
    value = value_of(text, known)
    if isinstance(value, int):
        return value
    return replaced(text, known) if any(name in text for name in known) else text


def is_plain_guard(text: str) -> bool:
    """Whether a guard only compares the sizes and values of inputs."""
    for node in ast.walk(parsed(text)):
        match node:
            case ast.Call(ast.Attribute(_, "size" | "stride" | "storage_offset" | "dim")):
                pass
            case ast.Call(function):
                name = ast.unparse(function)
                if not (name in FUNCTIONS or name in _INFIX or _GUARD_CALLS.fullmatch(name)):
                    return False
            case ast.Attribute(_, name) | ast.Name(name) if name.startswith("__"):
                return False
            case ast.Lambda() | ast.NamedExpr() | ast.JoinedStr() | ast.comprehension():
                return False
    return True
