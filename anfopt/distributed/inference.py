"""One input, split over the ranks of the default process group."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from .. import formats
from ..api import StrategyLike, summarize
from ..errors import DeviceError, InputError, StrategyError
from ..ir import AbstractTensor, AbstractTuple, FuncGraph, as_tensor
from ..ir.fingerprint import fingerprint
from ..ops import Loop, Receive, Send, nccl
from ..ops.gradients import communicating_nodes
from ..ops.groups import world
from ..passbase import Gather, PassContext, Ranks
from ..pipeline.arguments import Shapes, default_device, require_fixed, require_graph, with_shapes
from ..pipeline.modules import tuned_module
from ..pipeline.orders import has_orders
from ..pipeline.running import DEFAULT_PASSES, make_pass, run_passes
from ..runtime.cpu import heap
from ..runtime.devices import device_named
from ..signature.model import Signature
from ..strategy.file import load_strategy
from ..strategy.model import Strategy
from ..support.sizes import AUTO, Size, parse_budget, parse_size
from ..target import Target
from ..target.devices import rank_of
from ..target.files import Files
from ..target.ranks import own_device
from .agreement import agreeing
from .budget import common_budget
from .inputs import same_inputs

STRIP_BYTES = 2 << 20
"""Outputs travel in strips of about this size, so that no rank holds a second copy of one."""


class Shard(NamedTuple):
    """The box of an output that this rank made. `start` is its first index along each axis."""

    start: tuple[int, ...]
    tensor: torch.Tensor


def shard_inference(
    graph: FuncGraph,
    *,
    strategy: StrategyLike | None = None,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    shape: Shapes | None = None,
    gather: Gather = "first",
    mapped_outputs: bool = False,
) -> ShardedModule:
    """This rank's part of `graph`. Every rank calls it with the same model and settings.

    `device` is this rank's own, and `max_memory` binds each rank; the other keywords are those of
    `anfopt.optimize`. `gather` says who gets the outputs: the "first" rank (the others get None
    for each), "all", or "none" (each gets a list of its own Shards for a tensor that was split).
    """
    own, count = world()
    with agreeing() as facts:
        require_graph(graph)
        device = None if device is None else own_device(str(device))
        if gather not in ("first", "all", "none"):
            raise InputError(f"gather must be 'first', 'all' or 'none', not {gather!r}")
        source = formats.for_torch(with_shapes(graph, shape))
        facts["a different model"] = fingerprint(graph)
        facts["inputs of different shapes"] = repr([p.abstract for p in source.parameters])
        is_automatic = parse_budget(max_memory) == AUTO
        facts["a different kind of budget"] = str(is_automatic)
    if is_automatic:
        max_memory = common_budget(source, device)
    with agreeing() as facts:
        ranks = Ranks(count, own, gather)
        local, context = plan_rank(source, ranks, strategy, max_memory, device, mapped_outputs)
        facts["settings that give a different plan"] = local.attrs["plan"]
        module = ShardedModule(source, local, context)
    return module


def plan_rank(
    source: FuncGraph,
    ranks: Ranks,
    strategy: StrategyLike | None = None,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    mapped_outputs: bool = False,
    files: Files | None = None,
) -> tuple[FuncGraph, PassContext]:
    """The graph of rank `ranks.own`, and the context with its report. Needs no process group."""
    require_fixed(source)
    if has_orders(source):
        raise InputError(
            "the model is already planned for one process: give the ranks the original"
        )
    planned = (n for n in source.cnodes() if n.device or isinstance(n.callee, Loop))
    if node := next(itertools.chain(planned, communicating_nodes(source)), None):
        raise InputError(
            f"the model is already split or placed, at {node.name!r}: give the ranks the original"
        )
    if rank_of(name := default_device(device)) is not None:
        raise DeviceError(f"a rank computes on cpu or cuda:N, not on {name}")
    given = Strategy() if strategy is None else load_strategy(strategy)
    target = Target(name).typical()  # ranks on different GPUs must make the same plan
    context = PassContext(
        _on_ranks(given, ranks.count, name),
        name,
        target=target.with_files(files) if files else target,
        max_memory=None if max_memory is None else parse_size(max_memory),
        mapped_outputs=mapped_outputs,
        evaluate_foreign=formats.evaluate_foreign,
        ranks=ranks,
        largest_result=formats.largest_result,
    )
    local = run_passes(source, map(make_pass, (*DEFAULT_PASSES, "shard_ranks")), context)
    context.report.budget = context.max_memory
    context.report.before = summarize(source, Target.of(source, name), is_source=True)
    return local, context


def _on_ranks(strategy: Strategy, count: int, device: str) -> Strategy:
    """`strategy`, with all the ranks where it names no device or just the ranks' own."""

    def checked(devices: tuple[str, ...], place: str) -> tuple[str, ...]:
        if devices == (device,) and not Target(device).has_own_memory:
            return ()
        for each in devices:
            if (rank := rank_of(each)) is None:
                raise StrategyError(
                    f"{place}: on ranks, devices are rank:N, not {each}; "
                    "--device says what each rank computes on"
                )
            if rank >= count:
                raise StrategyError(f"{place}: there is no {each} in a job of {count} ranks")
        return devices

    def placed(entry: Any) -> Any:
        return entry and attrs.evolve(entry, devices=checked(entry.devices, entry.place))

    everyone = tuple(f"rank:{rank}" for rank in range(count))
    return attrs.evolve(
        strategy,
        devices=checked(strategy.devices, "the strategy's `devices`") or everyone,
        ops={key: placed(entry) for key, entry in strategy.ops.items()},
        nodes={key: placed(entry) for key, entry in strategy.nodes.items()},
        regions=tuple(map(placed, strategy.regions)),
    )


class ShardedModule(torch.nn.Module):
    """Called like the original, by all ranks together, each with the same whole inputs.

    A rank reads only its own rows of them, so they may be memory-mapped files. `source` is the
    graph with its shapes fixed; `report` is the same on every rank.
    """

    def __init__(self, source: FuncGraph, local: FuncGraph, context: PassContext) -> None:
        super().__init__()
        assert context.ranks is not None
        self.source, self.report = source, context.report
        self._signature, self._ranks = Signature.of(source), context.ranks
        self._device = torch.device(context.device)
        result = source.output.abstract
        self._outputs = result.items if isinstance(result, AbstractTuple) else (result,)
        self._pieces = local.attrs["pieces"]
        self._local = tuned_module(local, context.device)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = same_inputs(self.source, lambda: self._signature.flatten(args, kwargs))
        return self._signature.unflatten_outputs(self.run_flat(inputs))

    @torch.no_grad()
    def run_flat(
        self, inputs: Sequence[Any], out: Mapping[int, torch.Tensor] | None = None
    ) -> list[Any]:
        """The flat outputs for flat inputs. A rank that gathers output `i` puts it in `out[i]`."""
        try:
            return self._run(inputs, out)
        except BaseException:
            nccl.abort()
            raise

    def _run(self, inputs: Sequence[Any], out: Mapping[int, torch.Tensor] | None) -> list[Any]:
        own = self._ranks.own
        collects = self._ranks.collects(own)
        wholes = dict(out or {}) if collects else {}
        targets: list[torch.Tensor | None] = []
        for place, pieces in enumerate(self._pieces):
            if collects and pieces and place not in wholes:
                like = as_tensor(self._outputs[place])
                wholes[place] = device_named(str(self._device)).allocate(like)
            for rank, start, sizes in pieces or [(own, (), ())]:
                if rank == own:
                    targets.append(box_in(wholes[place], start, sizes) if place in wholes else None)
        buffers = {slot: target for slot, target in enumerate(targets) if target is not None}
        with heap.shared(self._ranks.count):
            values = iter(self._local.run_flat(inputs, buffers, keeps=False))
        outputs: list[Any] = []
        for place, pieces in enumerate(self._pieces):
            shards = []
            for rank, start, sizes in pieces:
                if rank == own:
                    shards.append(Shard(tuple(start), next(values)))
                    self._send(shards[-1].tensor)
                elif collects:
                    self._receive(box_in(wholes[place], start, sizes), rank)
            if not pieces:
                outputs.append(next(values))
            else:
                outputs.append(shards if self._ranks.gather == "none" else wholes.get(place))
        return outputs

    def _send(self, piece: torch.Tensor) -> None:
        for peer in range(self._ranks.count):
            if peer != self._ranks.own and self._ranks.collects(peer):
                for strip in _strips(piece):
                    Send(peer=peer).start([strip.to(self._device)], self._device, True).wait()

    def _receive(self, piece: torch.Tensor, peer: int) -> None:
        for strip in _strips(piece):
            receive = Receive(peer=peer, result=AbstractTensor.of(strip))
            strip.copy_(receive.start([], self._device, False).take())


def box_in(whole: Any, start: Sequence[int], sizes: Sequence[int]) -> Any:
    """Of a tensor, which may be lazy."""
    for axis, (first, size) in enumerate(zip(start, sizes, strict=True)):
        whole = whole.narrow(axis, first, size)
    return whole


def _strips(x: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover `x`, cut along its first axes so that each is as dense as can be."""
    if x.nbytes <= STRIP_BYTES:
        yield x
        return
    axis = next(axis for axis, size in enumerate(x.shape) if size > 1)
    for part in x.split(max(1, x.shape[axis] * STRIP_BYTES // x.nbytes), axis):
        yield from _strips(part)
