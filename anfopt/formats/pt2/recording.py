"""The program of a function at fixed sizes, noted down while it runs on fake tensors.

It is what `torch.export` would give, in a small part of the time. It has no control flow and no
number that depends on the data: for those, and whatever else it cannot note, it raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import ModelError
from ...ir import AbstractTensor, AbstractTuple
from ...ops.foreign import Literal, mapped
from .archive import plain_tensor, tensor_meta
from .emitter import Emitter, ProgramNames, Ref, argument
from .fakes import Fakes, stand_in
from .schema import SCHEMA_VERSION, Json, Program

SCOPE = "anfopt_scope"
"""The key under which a function annotates its operators with their stack of modules."""


def recorded(
    function: Callable[..., Any],
    examples: Sequence[torch.Tensor],
    device: torch.device,
    with_casts: bool,
) -> Program:
    """`function` on tensors like `examples`, but on `device`. It returns a tuple of tensors.

    `with_casts`, operators are seen after autocast, which needs torch to decompose them first.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # it is the process's, and would grow with each size
    recorder = _Recorder(mode)
    with torch.inference_mode(not with_casts), torch.no_grad():
        inputs = [stand_in(mode, x.shape, x.stride(), x.dtype, device) for x in examples]
        for x in inputs:
            recorder.add_input(x)
        with mode, recorder:
            return recorder.program(function(*inputs))


class _Recorder(TorchDispatchMode):
    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fakes, self._out = Fakes(mode), Emitter(ProgramNames((), {}), {})
        self._refs: dict[int, tuple[Ref, torch.Tensor]] = {}
        self._specs: list[Json] = []
        self._constants: dict[str, torch.Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # dynamo is off already, and the wrapper is slow

    def add_input(self, x: torch.Tensor) -> None:
        ref = self._out.placeholder(AbstractTensor.of(x))
        self._bind(x, ref)
        self._specs.append({"user_input": {"arg": argument(ref)}})

    def program(self, results: Sequence[torch.Tensor]) -> Program:
        graph = self._out.finish(tuple(map(self._ref, results)))
        outputs = [{"user_output": {"arg": item}} for item in graph["outputs"]]
        signature = {"input_specs": self._specs, "output_specs": outputs}
        model = {
            "graph_module": {"graph": graph, "signature": signature},
            "opset_version": {"aten": torch._C._get_max_operator_version()},
            "range_constraints": {},
            "schema_version": SCHEMA_VERSION,
            "verifiers": ["TRAINING"],
            "torch_version": str(torch.__version__),
        }
        return Program(model, self._constants)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.lift_fresh_copy.default
        positional, keywords = mapped((args, list(kwargs.items())), self._operand)
        result = self._fakes.call(func, args, kwargs)
        if isinstance(result, bool | int | float):  # fixed sizes or constants decide it
            return result
        many = isinstance(result, tuple | list)
        tensors = result if many else [] if result is None else [result]
        if not all(isinstance(x, FakeTensor) and x.layout == torch.strided for x in tensors):
            raise ModelError(f"{func} gives what is not a plain tensor")
        items = tuple(map(AbstractTensor.of, tensors))
        abstract = items[0] if tensors and not many else AbstractTuple(items)
        made = self._out.call(func.namespace, func.__name__, positional, dict(keywords), abstract)
        for tensor, ref in zip(tensors, made if isinstance(made, tuple) else [made], strict=True):
            self._bind(tensor, ref)
        scope = fx.traceback.get_current_meta().get("custom", {}).get(SCOPE, {})
        stack = ";".join(",".join((key, *place)) for key, place in scope.items())
        self._out.graph["nodes"][-1]["metadata"]["nn_module_stack"] = stack
        return result

    def _operand(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self._ref(item)
        if isinstance(item, torch.device):
            return Literal("device", "cpu")
        if isinstance(item, torch.layout | torch.memory_format):
            return Literal(type(item).__name__, str(item).removeprefix("torch."))
        return Literal("complex", str(item)) if isinstance(item, complex) else item

    def _ref(self, x: torch.Tensor) -> Ref:
        if id(x) not in self._refs:
            with torch.utils._mode_utils.no_dispatch():
                value = plain_tensor("a constant", x)
            ref = self._out.placeholder(AbstractTensor.of(x))
            self._bind(x, ref)
            name = f"lifted_tensor_{len(self._constants)}"
            spec = {"arg": {"name": ref.name}, "tensor_constant_name": name}
            # Torch wants constants before the inputs.
            self._specs.insert(len(self._constants), {"tensor_constant": spec})
            inputs = self._out.graph["inputs"]
            inputs.insert(len(self._constants), inputs.pop())
            self._constants[name] = value
        return self._refs[id(x)][0]

    def _bind(self, x: torch.Tensor, ref: Ref) -> None:
        """A tensor that is written in place, or returned as it is, goes on under the new name."""
        self._refs[id(x)] = ref, x
        sizes, strides = ([{"as_int": n} for n in numbers] for numbers in (x.shape, x.stride()))
        meta = tensor_meta(x.dtype, sizes, strides, int(x.storage_offset()))
        self._out.graph["tensor_values"][ref.name] = meta
