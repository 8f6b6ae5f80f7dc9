import numpy as np
import pytest
import torch

import anfopt
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter, ValueNode
from anfopt.ops import Cast, Pointwise
from anfopt.ops.formulas import _ARITHMETIC, _COMPARISONS, _POWERS
from anfopt.passes.fusion.checkers import CpuChecker
from anfopt.runtime.cpu.device import Cpu
from anfopt.runtime.cuda import norms
from anfopt.runtime.cuda.fused import TritonRunner

X, Y, MASK, BYTES = "x", "y", "mask", "bytes"
_BINARY = ("add", "div", "maximum", "minimum", "mul", "rsub", "sub", "_prelu_kernel")
_OPERANDS = {
    **dict.fromkeys(_BINARY, (X, Y)),
    **dict.fromkeys(("addcdiv", "addcmul"), (X, Y, Y)),
    **dict.fromkeys(("clamp", "clamp_max", "clamp_min"), (X, 0.3)),
}
_CALLS = [
    *((Pointwise(fn), _OPERANDS.get(fn, (X,))) for fn in _ARITHMETIC),
    *((Pointwise(fn), (X, 0.3)) for fn in _COMPARISONS),
    *((Pointwise("pow"), (X, power)) for power in _POWERS),
    *((Pointwise(f"logical_{fn}"), (X, MASK)) for fn in ("and", "or", "xor")),
    (Pointwise("logical_not"), (X,)),
    (Pointwise("bitwise_not"), (MASK,)),
    (Pointwise("lt"), (BYTES, Y)),
    (Pointwise("where"), (MASK, X, Y)),
    (Pointwise("masked_fill"), (X, MASK, -torch.inf)),
    (Pointwise("clamp"), (X, None, 0.3)),
    (Pointwise("clamp"), (X, 2, 1)),
    (Pointwise("hardtanh"), (X, 0.0, 6.0)),
    (Pointwise("leaky_relu"), (X, 0.2)),
    (Pointwise("elu"), (X, 0.5, 2, 3)),
    (Pointwise("softplus"), (X, 2, 1)),
    (Pointwise("gelu", (("approximate", "tanh"),)), (X,)),
    (Pointwise("sub", (("alpha", 0.1),)), (X, Y)),
    (Pointwise("mul"), (X, MASK)),
    (Pointwise("mul"), (BYTES, X)),
    (Cast(torch.bool), (X,)),
    (Cast(torch.bfloat16), (BYTES,)),
    (Cast(torch.float16), (X,)),
]


@pytest.fixture
def fused(monkeypatch):
    """Fuses a graph; with `atomic`, every sum that the rules on structure allow is atomic."""
    monkeypatch.setattr(CpuChecker, "check_shape", lambda *_: None)

    def fuse(graph, atomic=False):
        passes = ["fuse_kernels", *["atomic_add_clean:cin=true"] * atomic]
        result = anfopt.optimize(graph, passes=passes)
        assert not [each for each in result.report.refusals if each.pass_name == "fuse_kernels"]
        return result.graph

    return fuse


@pytest.fixture
def every_formula():
    """For a dtype: a graph with an output for each formula, and inputs in several ranges."""

    def make(dtype):
        noise = torch.randn(2, 37, generator=torch.manual_seed(0), dtype=torch.float64)
        special = torch.tensor([0, -0.0, 0.3, 1, -1, 3, -3, 6, 50, -50, 200, -200, torch.nan])
        if dtype == torch.float16:  # torch's pow(-0.0, -0.5) has the other sign in this type alone
            special[1] = 0
        mask, small = noise[1] > 0, torch.arange(37, dtype=torch.uint8) * 7
        inputs = [
            [x.to(dtype), noise[1].to(dtype), mask, small]
            for x in (noise[0] * 3, noise[0] * 1e-3, special.repeat(3)[:37])
        ]
        names = X, Y, MASK, BYTES
        given = {
            n: Parameter(n, AbstractTensor.of(x)) for n, x in zip(names, inputs[0], strict=True)
        }
        calls = [CNode(op, [given.get(a) or ValueNode(a) for a in args]) for op, args in _CALLS]
        return FuncGraph("all", given.values(), CNode(MakeTuple(), calls)), inputs

    return make


@pytest.fixture
def interpreter(monkeypatch):
    """Gives the CPU a GPU's Triton kernels, in a process that has TRITON_INTERPRET=1."""
    import triton.language as tl
    from triton.runtime import interpreter

    cast, patch = interpreter.InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor

    def indexable(tensor, scope):
        """Triton 3.6 reads a loop's bounds in a way that numpy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def rounding(self, source, target):
        """The interpreter cuts float32 down to bfloat16, where a GPU rounds to the nearest."""
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, target)
        bits = torch.tensor(source.data).bfloat16().view(torch.int16).numpy()
        return interpreter.TensorHandle(bits.view(np.uint16), target.scalar)

    def tuned(self, plain, scope):
        return norms.with_norm_kernels(plain, self, scope), 0

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", indexable)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "cast_impl", rounding)
    monkeypatch.setattr(Cpu, "fused", lambda self, group: TritonRunner(group, self.place))
    monkeypatch.setattr(Cpu, "tuned", tuned)
    monkeypatch.setattr(norms, "can_launch", lambda place: True)
