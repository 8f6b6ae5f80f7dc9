"""Capturing a model for all sizes at once, nearly as quickly as for one.

Dynamo's own way is to carry a formula for each extent through every operator, which is slow, and
which guards on much that a model never asks. Here each operator runs at the call's own sizes, and
dynamo is shown a *twin* of its result, whose extents and strides are all new symbols. So guards
come only from the model's own Python. They become `Conditions`, since what the symbols are for
another input is known only once the graph has been followed on it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch._dynamo import exc, utils
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import ConstantSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, builder, builtin
from torch._guards import SLoc
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ValueRangesSLoc, has_free_symbols
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from .captured import is_plain
from .conditions import Conditions, numbers_of
from .gradients import bar_backward
from .tracing import SYMBOLIC

_ARGUMENTS = ("L['args']", "L['kwargs']")
_META = torch.device("meta")
_TWINS = "anfopt_twins"
_HASH_METHODS = "tp_hash_impl", "hash_impl", "get_python_hash"
"""What releases of dynamo have called it, the newest first."""
_RANGES = [ValueRanges(least, int_oo) for least in (0, 1)]
_PLACE, _SOURCE = SLoc(None, None), ConstantSource("twin")
_FIRST_SYMBOL = 1000
"""Dynamo numbers its own below this."""


class NeedsSizes(exc.TorchDynamoException):
    """The model does something that twins cannot stand for."""


@contextlib.contextmanager
def unsized() -> Iterator[None]:
    """Around dynamo's conversion of one frame, which holds its lock."""
    if forward_ad._current_level >= 0:
        raise NeedsSizes("only torch itself can run the graph")
    hash_method = next((name for name in _HASH_METHODS if name in vars(TensorVariable)), None)
    if hash_method is None:  # a set of tensors would go unnoticed
        raise NeedsSizes("this torch hashes tensors in an unknown way")
    to_fake: Callable[..., Any] = builder.wrap_to_fake_tensor_and_record
    run_node: Callable[..., Any] = utils.run_node
    create_input = SubgraphTracer.create_graph_input
    hash_of = getattr(TensorVariable, hash_method)

    def fake(value: Any, tx: Any, *, source: Any, **keywords: Any) -> Any:
        if not (source and source.name.startswith(_ARGUMENTS) and _may_vary(value)):
            return to_fake(value, tx, source=source, **keywords)
        fixed = to_fake(value, tx, source=source, **keywords | {"is_tensor": False})
        if source.name.endswith("._base"):  # of an input that is a view
            return fixed
        free = (None,) * value.dim()
        tx.output.input_source_to_sizes_strides[source] = {"size": free, "stride": free}
        twins = vars(tx.output).setdefault(_TWINS, _Twins(tx.output.shape_env))
        return twins.of(fixed, is_input=True)

    def kept(tracer: Any, name: str, kind: Any, example: Any, *args: Any, **keywords: Any) -> Any:
        proxy = create_input(tracer, name, kind, example, *args, **keywords)
        twins = vars(tracer.output_graph).get(_TWINS)
        if twins and isinstance(example, torch.Tensor) and twins.concern(example):
            tracer.create_proxy("call_function", _keep, (proxy,), {})
        return proxy

    def run(output: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        twins = vars(output).get(_TWINS)
        if twins is None or not twins.concern((args, kwargs)):
            return run_node(output, node, args, kwargs, module)
        try:
            if output.current_tracer is not output.root_tracer:
                raise NeedsSizes("a graph within a graph")
            if node.target is getattr and args[1] == "_base":
                raise NeedsSizes("what a tensor is a view of")
            return twins.result(lambda *xs: run_node(output, node, *xs, module), (args, kwargs))
        except Exception as error:  # dynamo lets the model catch it, and the graph shows no sign
            twins.failure = f"an operator that fails at these sizes: {error}"
            raise

    def compared(node: fx.Node) -> None:
        if twins := vars(InstructionTranslator.current_tx().output).get(_TWINS):
            twins.compared.add(node)

    def example_for_is(node: fx.Node, *args: Any, **keywords: Any) -> Any:
        compared(node)
        return utils.extract_fake_example_value(node, *args, **keywords)

    def hashed(variable: Any, *args: Any) -> Any:
        compared(variable.as_proxy().node)
        return hash_of(variable, *args)

    with (
        mock.patch.object(builtin, "extract_fake_example_value", example_for_is),
        mock.patch.object(TensorVariable, hash_method, hashed),
        mock.patch.object(builder, "wrap_to_fake_tensor_and_record", fake),
        mock.patch.object(SubgraphTracer, "create_graph_input", kept),
        mock.patch.object(utils, "run_node", run),
    ):
        yield


def take_conditions(
    output: Any, graph: fx.GraphModule, examples: Sequence[Any]
) -> Conditions | None:
    """The guards on twins, which dynamo could not check; None if this capture has no twin."""
    twins: _Twins | None = vars(output).pop(_TWINS, None)
    if twins is None:
        return None
    if twins.failure:
        raise NeedsSizes(twins.failure)
    if output.random_calls:  # they are made before the graph can turn a call away
        raise NeedsSizes("Python's random numbers")
    if not all(is_plain(x) for x in examples if isinstance(x, torch.Tensor)):
        raise NeedsSizes("only torch itself can run the graph")
    for node in graph.graph.find_nodes(op="call_function", target=_keep):
        graph.graph.erase_node(node)
    graph.recompile()
    return twins.conditions(graph.graph)


def _keep(x: torch.Tensor) -> None:
    """Keeps an input in the graph, though the model may only ask for its size."""


def _may_vary(x: object) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return is_plain(x) and x.dim() > 0 and not isinstance(x, torch.nn.Parameter)


class _Blank(torch.Tensor):
    """Torch makes a tensor without computing on its sizes only for a class such as this."""

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **keywords: Any) -> Any:
        return NotImplemented


class _Twins:
    """The twins of one capture, and the fake tensors of fixed sizes that they stand for."""

    def __init__(self, shapes: Any) -> None:
        self._shapes, self._serials = shapes, itertools.count(_FIRST_SYMBOL)
        self._symbols: set[sympy.Symbol] = set()
        self._twins: dict[int, FakeTensor] = {}
        self._fixed: dict[int, FakeTensor] = {}
        self.failure: str | None = None
        self.compared: set[fx.Node] = set()
        """Those whose identity was asked. That of `x.contiguous()` depends on the layout."""

    def concern(self, arguments: Any) -> bool:
        return any(
            id(x) in self._fixed or (isinstance(x, (torch.Tensor, *SYMBOLIC)) and self._reads(x))
            for x in pytree.tree_leaves(arguments)
        )

    def _reads(self, value: Any) -> bool:
        numbers = numbers_of(value) if isinstance(value, torch.Tensor) else [value]
        exprs: Iterator[Any] = (n.node._expr for n in numbers if isinstance(n, SYMBOLIC))
        return any(not self._symbols.isdisjoint(expr.free_symbols) for expr in exprs)

    def result(self, call: Any, arguments: Any) -> Any:
        """What `call` gives. If that is no tensor, it is a question about sizes, for the twins."""
        has_tensors = any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(arguments))
        fixed = pytree.tree_map(self._at_present, arguments)
        result = call(*fixed)
        leaves = pytree.tree_leaves(result)
        if any(isinstance(x, SYMBOLIC) for x in leaves):
            raise NeedsSizes("a number that depends on the data")
        for x in pytree.tree_leaves(fixed):
            if id(x) in self._twins:
                self._follow(x)
        if any(isinstance(x, torch.Tensor) for x in leaves):
            if not all(x is None or isinstance(x, torch.Tensor) for x in leaves):
                raise NeedsSizes("a result of both tensors and numbers")
            given = {id(x) for x in pytree.tree_leaves(fixed)} - self._twins.keys()
            return pytree.tree_map_only(
                torch.Tensor, lambda x: x if id(x) in given else self.of(x), result
            )
        return None if has_tensors and result is None else call(*arguments)

    def _at_present(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            if value.node.hint is None:
                raise NeedsSizes("a number that depends on the data")
            return value.node.hint
        if isinstance(value, slice):
            return slice(*map(self._at_present, (value.start, value.stop, value.step)))
        if isinstance(value, torch.Size):
            return torch.Size(map(self._at_present, value))
        return self._fixed.get(id(value), value)

    def of(self, fixed: Any, is_input: bool = False) -> FakeTensor:
        if id(fixed) in self._twins:
            return self._twins[id(fixed)]
        if type(fixed) is not FakeTensor or fixed.layout != torch.strided or fixed.is_nested:
            raise NeedsSizes("a tensor that is not plain")
        if has_free_symbols(fixed) or torch._C._functorch.peek_interpreter_stack():
            raise NeedsSizes("a tensor whose size dynamo follows itself")
        sizes = [self._symbol(n, min(n, 1)) for n in fixed.shape]
        strides = [self._symbol(n, 0) for n in fixed.stride()]
        offset = fixed.storage_offset() if is_input else self._symbol(fixed.storage_offset(), 0)
        with no_dispatch(), torch.inference_mode(False), torch._C._DisablePythonDispatcher():
            blank = torch.Tensor._make_wrapper_subclass(
                _Blank, sizes, strides, offset, dtype=fixed.dtype, device=_META, storage_size=0
            )
            with torch._C.DisableTorchFunction():
                twin = FakeTensor(fixed.fake_mode, blank, fixed.fake_device)
        self._twins[id(fixed)], self._fixed[id(twin)] = twin, fixed
        self._follow(fixed)
        return twin

    def _follow(self, fixed: FakeTensor) -> None:
        """Give a twin what an operator may have changed in place."""
        twin = self._twins[id(fixed)]
        if [n if isinstance(n, int) else n.node.hint for n in numbers_of(twin)] != numbers_of(
            fixed
        ):
            raise NeedsSizes("a change of shape in place")
        if fixed.grad_fn is not None and twin.grad_fn is None:
            bar_backward(twin.requires_grad_(False))
        elif fixed.grad_fn is None:
            (twin if twin.grad_fn is None else twin.detach_()).requires_grad_(fixed.requires_grad)

    def _symbol(self, value: Any, least: int) -> torch.SymInt:
        sign = {"positive": True} if least else {"nonnegative": True}
        symbol = sympy.Symbol(f"s{next(self._serials)}", integer=True, **sign)
        self._symbols.add(symbol)
        self._shapes.backed_var_to_val[symbol] = sympy.Integer(value)
        self._shapes.var_to_range[symbol] = _RANGES[least]
        self._shapes.var_to_range_sloc[symbol] = ValueRangesSLoc(_PLACE, _PLACE)
        self._shapes.var_to_sources[symbol] = [_SOURCE]
        return torch.SymInt(SymNode(symbol, self._shapes, int, value))

    def conditions(self, graph: fx.Graph) -> Conditions:
        shapes, own = self._shapes, self._symbols
        tests = [guard.expr for guard in shapes.guards if guard.expr.free_symbols & own]
        shapes.guards[:] = [guard for guard in shapes.guards if not guard.expr.free_symbols & own]
        for symbol, value in shapes.replacements.items():
            if symbol in own or value.free_symbols & own:
                tests.append(sympy.Eq(symbol, value, evaluate=False))
        ranges = {symbol: shapes.var_to_range[symbol] for symbol in own}
        bounds = {symbol: (each.lower, each.upper) for symbol, each in ranges.items()}
        conditions = Conditions(graph, tests, bounds, self.compared)
        if not conditions.is_complete or any(shapes.deferred_runtime_asserts.values()):
            raise NeedsSizes("a guard on more than the sizes of tensors")
        return conditions
