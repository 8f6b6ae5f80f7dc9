"""The structures of layer.h, field for field."""

from __future__ import annotations

import ctypes
import enum
from ctypes import POINTER, c_float, c_int64, c_void_p

N, D, H, W, C = range(5)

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


class Activation(enum.IntEnum):
    NONE = 0
    CLAMP = 1
    LEAKY = 2
    SILU = 3
    HARDSWISH = 4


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
    _fields_ = (("word", c_int64), ("offset", c_int64), ("given", c_int64), ("step", _Axes))


class Sampling(ctypes.Structure):
    _fields_ = (("taps", c_int64), ("picks", c_void_p), ("shares", c_void_p))


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "tensors", "nanoseconds")),
        ("input", Operand),
        ("residual", Operand),
        ("size", _Axes),
        *((name, _Pixels) for name in ("box", "kernel", "stride", "dilation", "pad", "spread")),
        *((name, c_int64) for name in ("depth", "vectors", "rows")),
        *((name, c_int64) for name in ("panel_count", "task_panels", "cached_panels", "scratch")),
        ("terms", c_int64),
        ("panels", POINTER(Panel)),
        ("samplings", POINTER(Sampling)),
        *((name, c_void_p) for name in ("weights", "bias", "slopes", "gains", "direct_weights")),
        ("activation", c_int64),
        ("low", c_float),
        ("high", c_float),
    )
