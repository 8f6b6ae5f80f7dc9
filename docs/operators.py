"""Writes operators.md from the code: `python docs/operators.py`."""

import importlib
import pkgutil
import re
import textwrap
from collections.abc import Collection
from pathlib import Path

import attrs

from anfopt import ops
from anfopt.ir import Record
from anfopt.ops import Custom, Loop, OnnxOp, Op, Reduction, Reshape
from anfopt.ops.portable import ATEN, ONNX, RULES

PAGE = """\
# Supported operators

`python docs/operators.py` writes this page from the code. Any operator that is not listed stays
opaque: it is saved as it came and, [as a rule](onnx.md#reading), runs whole. `anfopt show` prints
it as `aten.NAME` or `onnx.NAME`. A listed one stays opaque too in a form that no primitive has,
such as an antialiased resize. [new-operator.md](new-operator.md) shows how to add one.

## Read from `.pt2` and torch modules

These ATen operators, with their in-place forms, become primitives or are removed. `{{n}}` is 1, 2
or 3. [formats.md](formats.md#reading) has the conditions.

{aten}

At fixed sizes, so does an operator that torch composes of these alone, such as `tile` or `diff`.
Fourier transforms, the operators on complex numbers around them, `cdist` and `embedding` stay
opaque, but stream along the axes that they leave alone.

## Read from ONNX

[onnx.md](onnx.md#reading) has the conditions, and the spellings of several nodes that are joined.

{onnx}

## With dynamic sizes

Reshapes, broadcasts, pools, pads and norms are read whatever their extents. Along a dynamic axis:

| Form | It is |
|---|---|
| A slice with an open end, or one counted from the end | Streamed |
| Nearest upsampling by a whole factor, and any resize by a power of two | Streamed |
| A pad or crop by a few computed rows; `auto_pad` with a stride | Streamed, as `Warp` |
| A resize by nearly a whole factor, as to a skip or with `align_corners` | Streamed, as `Warp` |
| A resize of one row, as after global pooling | Streamed |
| A reshape that merges or parts two dynamic axes, as before an attention | Whole |
| Circular padding | Whole along the axes that wrap |
| Other resizing and slices, and `roll` | Whole |

The tuned runtime fixes the sizes of each call, so this matters only for saved loops.

## Primitives

The classes in `anfopt/ops`, as the [text form](ir.md#text-form) names them. One that splits has
a region rule, which may still refuse an axis; the report then says why. A
[barrier](memory.md#barriers) is also gathered strip by strip along the axes that it reduces.

| Primitive | Attributes | Splits | What it is |
|---|---|---|---|
{primitives}
"""


def listed(names: Collection[str]) -> str:
    def shortened(name: str) -> str:
        general = re.sub("[123]d", "{n}d", name)
        return general if all(general.format(n=n) in names for n in (1, 2, 3)) else name

    return textwrap.fill(", ".join(f"`{name}`" for name in sorted({*map(shortened, names)})), 100)


def splits(kind: type[Op]) -> str:
    if issubclass(kind, Reduction):
        return "Barrier"
    return "No" if kind.region is Op.region else "Yes"


def row(kind: type[Op]) -> str:
    summary = " ".join((kind.__doc__ or "").partition("\n\n")[0].split())
    fields = ", ".join(f"`{field.name}`" for field in attrs.fields(kind))
    cells = f"`{kind.__name__}`", fields, splits(kind), summary.replace("|", "\\|")
    return f"| {' | '.join(cells)} |"


def page() -> str:
    for module in pkgutil.walk_packages(ops.__path__, "anfopt.ops."):  # some load on first use
        importlib.import_module(module.name)
    ours = (kind for kind in Record.registry.values() if kind.__module__.startswith("anfopt.ops."))
    kinds = [kind for kind in ours if issubclass(kind, Op)]
    bases = {base for kind in kinds for base in kind.__mro__[1:]} - {Custom, Loop, OnnxOp, Reshape}
    rows = (row(kind) for kind in sorted(set(kinds) - bases, key=lambda kind: kind.__name__))
    aten, onnx = listed(RULES[ATEN]), listed(RULES[ONNX])
    return PAGE.format(aten=aten, onnx=onnx, primitives="\n".join(rows))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
