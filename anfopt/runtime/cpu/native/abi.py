"""The structures of layer.h, field for field. The compiler checks that they are."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterator
from ctypes import POINTER, c_float, c_int64, c_void_p

N, D, H, W, C = range(5)

MISMATCH = "abi.py and layer.h disagree on"

_Axes, _Pixels = c_int64 * 5, c_int64 * 4


class Kind(enum.IntEnum):
    DIRECT = 0
    WINOGRAD = 1
    DEPTHWISE = 2
    MAXIMUM = 3
    COPY = 4
    ELEMENTWISE = 5
    MOMENTS = 6
    RESAMPLE = 7
    NORM = 8
    ATTENTION = 9
    SUMS = 10


class Activation(enum.IntEnum):
    NONE = 0
    CLAMP = 1
    LEAKY = 2
    SILU = 3
    HARDSWISH = 4
    SIGMOID = 5
    GELU = 6
    TANH_GELU = 7
    TANH = 8
    ELU = 9
    MISH = 10
    HARDSIGMOID = 11
    SQUARE = 12


class Type(enum.IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2


class Status(enum.IntEnum):
    DONE = 0
    NO_MEMORY = 1
    SHORT_SCRATCH = 2


class Piece(ctypes.Structure):
    _fields_ = (("tensor", c_int64), ("at", _Axes), ("start", _Axes), ("size", _Axes))


class Operand(ctypes.Structure):
    _fields_ = (("count", c_int64), ("size", _Axes), ("pieces", POINTER(Piece)))


class Panel(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("input", "channel", "count")),
        ("phase", _Pixels),
        ("lacks", c_int64),
    )


class Slot(ctypes.Structure):
    _fields_ = (("word", c_int64), ("offset", c_int64), ("dim", _Axes), ("step", _Axes))


class Sampling(ctypes.Structure):
    _fields_ = (("taps", c_int64), ("picks", c_void_p), ("shares", c_void_p))


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "tensors", "type", "nanoseconds", "overlaps")),
        ("input", Operand),
        ("residual", Operand),
        ("size", _Axes),
        ("box", _Pixels),
        ("parted", c_int64),
        *((name, _Pixels) for name in ("kernel", "stride", "dilation", "pad", "spread")),
        *((name, c_int64) for name in ("depth", "vectors", "fold", "rows")),
        *((name, c_int64) for name in ("panel_count", "task_panels", "cached_panels", "scratch")),
        ("terms", c_int64),
        ("panels", POINTER(Panel)),
        ("samplings", POINTER(Sampling)),
        *((name, c_void_p) for name in ("weights", "bias", "gains", "direct_weights")),
        *((name, c_void_p) for name in ("shifts", "scales", "offsets", "slopes")),
        *(
            (name, c_int64)
            for name in ("activation", "adds_last", "multiplies", "divides", "is_long", "centres")
        ),
        *((name, c_float) for name in ("low", "high", "scale", "epsilon", "floor")),
    )


class Call(ctypes.Structure):
    _fields_ = (("layers", c_void_p), ("count", c_int64), ("slots", c_void_p), ("word", c_int64))


def assertions() -> str:
    """C++ that compiles only if layer.h agrees with this file. Each line names what it tests."""
    return "".join(f'static_assert({test}, "{MISMATCH} {name}");\n' for name, test in _tests())


def _tests() -> Iterator[tuple[str, str]]:
    values = dict(zip("NDHWC", (N, D, H, W, C), strict=True))
    values |= {each.name: each.value for each in (*Kind, *Activation, *Type, *Status)}
    for name, value in values.items():
        yield name, f"{name} == {value}"
    for struct in (Piece, Operand, Panel, Slot, Sampling, Layer, Call):
        name = struct.__name__
        yield f"the size of {name}", f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind, *_ in struct._fields_:
            member, place = f"{name}::{field}", getattr(struct, field)
            yield member, f"offsetof({name}, {field}) == {place.offset}"
            yield member, f"sizeof({member}) == {place.size}"
            yield member, f"IS_INTEGER<decltype({member})> == {int(kind is c_int64)}"
