"""The time and memory of a plan, and a tile for each of its sweeps."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import NamedTuple

from anfopt.analysis.files import is_input
from anfopt.analysis.memory import may_be_away, own_bytes
from anfopt.analysis.reserve import SEGMENT, library_bytes
from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph
from anfopt.ops import Op, Slice
from anfopt.target import Target

from .estimate import Estimator, Option, SweepEstimate
from .outputs import EarlyOutputs
from .partition import Partition, Task, inputs_of, results_of
from .search import Limits, Plan, Searcher
from .sweep import Sweep, Tile

__all__ = ["Limits", "Pin", "Plan", "Planner"]

MEMORY_PRICE = 0.3
"""Saving all of the unsplit model's memory is worth this fraction of its time, if strips gain."""

SMALL_CACHES = 8
"""Memory within this many times the size of the cache is too little to be worth saving."""

NEARLY = 1.01
"""Where nothing fits, the last hundredth of the memory is not worth ever more steps."""

ELEMENT_BYTES = 8
"""Where nothing fits, an element over the limit weighs as much as this many bytes."""


class Pin(NamedTuple):
    """What a strategy has settled about a sweep: a tile, or only the axis to stream along."""

    label: str
    tile: Tile | None = None
    keep: bool = True
    must_split: bool = False


class _Traffic(NamedTuple):
    """The whole tensors that a task reads, and the memory that each of its results takes."""

    inputs: tuple[AnfNode, ...]
    results: dict[CNode, int]
    elements: list[int]
    """Of those results that can be too large: nothing can be done about an output."""


class Planner(Searcher):
    """Estimates the plan for each set of kept tensors that a search tries.

    `pins` says what is settled for a sweep. Streamed results in `given` take no working memory.
    The outputs in `copied` take twice their size, unless they are streamed.
    """

    def __init__(
        self,
        partition: Partition,
        target: Target,
        pins: Callable[[Sweep], Pin],
        given: Set[AnfNode],
        copied: Set[AnfNode],
    ) -> None:
        self.partition, self.pins, self.given, self.copied = partition, pins, given, copied
        self.target, self.estimator = target, Estimator(target)
        self.inputs: set[AnfNode] = set()
        """Those that take memory only for what is loaded of them."""
        self.disk = math.inf
        if target.files:
            chunks = zip(partition.outputs, target.files.chunks, strict=False)
            self.estimator.chunks = {node: each for node, each in chunks if each}
        if target.files and target.parks_on_disk:
            self.inputs = {arg for node in partition.order for arg in node.args if is_input(arg)}
            self.disk = target.files.disk
        self.estimate: Callable[[Sweep, Estimator], SweepEstimate] = SweepEstimate
        self.small = SMALL_CACHES * target.cost.cache
        self._estimates: dict[Sweep, SweepEstimate] = {}
        self._options: dict[tuple[Sweep, bool], list[Option]] = {}
        self._tasks: dict[frozenset[CNode], list[Task]] = {}
        # The plans that a search tries have most of their tasks in common.
        self._traffic = functools.cache(self._traffic_of)
        self._gap = functools.cache(self._gap_of)
        self._choice = functools.cache(self._choose)
        self.libraries = library_bytes(partition.order, target)
        self.byte_price = 0.0
        if target.gains_from_strips:
            free = Limits(math.inf, math.inf)
            unsplit = self._costed(frozenset(), list(partition.order), frozenset(), free)
            self.byte_price = MEMORY_PRICE * unsplit.seconds / max(self.small, unsplit.peak)

    def plan(self, kept: frozenset[CNode], host: Set[AnfNode], limits: Limits) -> Plan:
        """The best tiles, if these tensors are kept and streamed results in `host` are parked."""
        if kept not in self._tasks:
            self._tasks[kept] = self.partition.tasks(kept)
        return self._costed(kept, self._tasks[kept], host, limits)

    def leanest(self, sweep: Sweep) -> Tile:
        """The strips, uncut along other axes, that take the least memory."""
        return min(self._options_for(sweep, False), key=lambda option: option.memory).tile

    def thinner(self, sweep: Sweep, tile: Tile) -> Tile | None:
        """The next strips that take less memory, if the sweep is free to have them."""
        options = self._options_for(sweep, len(tile) > 1)
        memory = next((option.memory for option in options if option.tile == tile), 0)
        return next((o.tile for o in options if o.tile and o.memory < memory), None)

    def hastened(self, plan: Plan, host: Set[AnfNode], limits: Limits) -> Plan:
        """With the fastest tiles that do not raise the plan's peak."""
        faster = self.plan(plan.kept, host, limits._replace(memory=plan.peak + 1, thrifty=False))
        return plan if plan.excess or faster.excess else faster

    def _costed(
        self, kept: frozenset[CNode], tasks: list[Task], host: Set[AnfNode], limits: Limits
    ) -> Plan:
        """Follow the whole tensors from task to task, and tile each sweep in the room left."""
        traffic = {task: self._traffic(task) for task in tasks}
        last = {arg: task for task, each in traffic.items() for arg in each.inputs}
        held: dict[AnfNode, int] = {}
        tiles: dict[Sweep, Tile] = {}
        parked = set(self.inputs)
        on_disk: dict[AnfNode, int] = {}
        live, seconds, peak, excess = float(self.libraries), 0.0, 0.0, 0.0
        is_housed = self.target.writes_to_places and SEGMENT < limits.memory < math.inf
        outputs = self.partition.outputs if is_housed else ()
        early = EarlyOutputs((y for y in outputs if y not in host and y not in self.given), last)
        for task, (inputs, results, elements) in traffic.items():
            spent = {arg: held.pop(arg) for arg in inputs if arg in held and last[arg] is task}
            fetched = sum(arg.abstract.nbytes for arg in inputs if arg in parked) if parked else 0
            outside: tuple[CNode, ...] = ()  # streamed to where they take no working memory
            if isinstance(task, Sweep):
                outside = tuple([node for node in results if node in host or node in self.given])
            apart = early.beside(task, (*held, *spent, *results)) if is_housed else 0
            if isinstance(task, Sweep):
                room = Limits(limits.memory - live - apart, *limits[1:])
                staged = self._staged(task, parked, outside)
                option, needed = self._choice(task, tuple(spent), outside, fetched, staged, room)
                tiles[task], outside = option.tile, outside if option.tile else ()
                seconds += option.seconds
                excess += max(0, option.elements - limits.elements)
            else:
                fetched *= isinstance(task.callee, Op | FuncGraph)  # a tuple reads no data
                if self.inputs and isinstance(task.callee, Slice) and task.callee.step == 1:
                    fetched = min(fetched, task.abstract.nbytes)
                needed = fetched + self._whole_bytes(task, sum(spent.values()))
                seconds += self.estimator.facts(task).seconds
            if fetched or outside:
                sent = [node for node in outside if node in host]
                parked.update(sent)
                moved = fetched + sum(node.abstract.nbytes for node in sent)
                seconds += moved / (self.target.cost.host_bandwidth or math.inf)
                if self.target.parks_on_disk:
                    elements = [] if len(outside) == len(results) else elements
                    on_disk |= {n: n.abstract.nbytes for n in sent if n not in self.given}
                    excess += max(0, sum(on_disk.values()) - self.disk)
                    on_disk = {n: size for n, size in on_disk.items() if last.get(n) is not task}
            needed += apart
            peak = max(peak, live + needed)
            excess += max(0, live + needed - limits.memory)
            excess += sum([n - limits.elements for n in elements if n > limits.elements])
            made = {node: size for node, size in results.items() if node not in outside}
            if not (isinstance(task, Sweep) and tiles[task]):
                made = {node: size + self._gap(node) for node, size in made.items()}
            held.update(made.items())
            live += sum(made.values()) - sum(spent.values())
        return Plan(kept, tasks, tiles, frozenset(parked - self.inputs), seconds, peak, excess)

    def _staged(self, sweep: Sweep, parked: Set[AnfNode], outside: Sequence[CNode]) -> int:
        """The bytes that may pass between a device and its host in the sweep's steps."""
        if not self.target.cost.host_bandwidth:
            return 0
        away = (source for source in sweep.sources if source in parked or may_be_away(source))
        return sum(node.abstract.nbytes for node in (*away, *outside))

    def _whole_bytes(self, node: CNode, spent: int) -> int:
        """What a node outside any sweep adds, if it is the last to read `spent` bytes."""
        facts, stored = self.estimator.facts(node), self.target.stored
        return stored(facts.scratch) + max(0, stored(facts.size) - spent * facts.reuses)

    def _traffic_of(self, task: Task) -> _Traffic:
        results = results_of(task)
        inner = (node.abstract for node in results if node not in self.partition.returned)
        inputs = dict.fromkeys(inputs_of(task))
        return _Traffic(
            tuple(arg for arg in inputs if isinstance(arg, CNode) or arg in self.inputs),
            {node: self._stored(node) for node in results},
            [each.numel for each in inner if isinstance(each, AbstractTensor)],
        )

    def _stored(self, node: CNode) -> int:
        return self.target.stored(node.abstract.nbytes, node in self.partition.returned)

    def _gap_of(self, node: CNode) -> int:
        """How much more a tensor takes if a kernel allocates it than if a loop does."""
        return max(0, self.target.cost.footprint(own_bytes(node)) - self._stored(node))

    def _choose(
        self,
        sweep: Sweep,
        spent: Collection[AnfNode],
        outside: Collection[CNode],
        fetched: int,
        staged: int,
        room: Limits,
    ) -> tuple[Option, float]:
        """The best option that fits, or else the smallest; and the memory that it adds."""
        results = results_of(sweep)
        inside = [node for node in results if node not in outside]
        made, made_inside = (sum(map(self._stored, nodes)) for nodes in (results, inside))
        copies = sum(node.abstract.nbytes for node in results if node in self.copied)
        recycled: dict[frozenset[AnfNode], int] = {}

        def added(option: Option) -> float:
            if not option.tile:
                return max(option.memory, copies) + made + fetched
            if option.consumed not in recycled:
                recycled[option.consumed] = self._recycled(option.consumed & {*spent}, inside)
            on_the_way = 2 * staged * option.share  # the windows and strips of two steps
            return option.memory + on_the_way + made_inside - recycled[option.consumed]

        price = self.byte_price * room.thrifty
        small = self.target.cost.cache if self.target.parks_on_disk else self.small
        for banded in (False, True):
            options = self._options_for(sweep, banded)
            fitting = [
                o for o in options if o.elements <= room.elements and added(o) <= room.memory
            ]
            if sum(map(self._gap, results)) > room.gaps:
                fitting = [option for option in fitting if option.tile] or fitting
            if fitting:
                best = min(fitting, key=lambda option: option.seconds + price * option.memory)
                # Bands recompute their halos, so they gain only where a row is very large.
                if banded or best.memory < small:
                    return best, added(best)
        sizes = [added(o) + max(0, o.elements - room.elements) * ELEMENT_BYTES for o in options]
        lean = (o for o, size in zip(options, sizes, strict=True) if size <= NEARLY * min(sizes))
        best = min(lean, key=lambda option: option.seconds)
        return best, added(best)

    def _recycled(self, sources: Set[AnfNode], results: list[CNode]) -> int:
        """The bytes of the results that can each take the place of a source of their type."""
        if not sources:
            return 0
        wanted = Counter(n.abstract for n in results if n not in self.partition.returned)
        offered = Counter(source.abstract for source in sources)
        return sum(abstract.nbytes for abstract in (wanted & offered).elements())

    def _options_for(self, sweep: Sweep, banded: bool) -> list[Option]:
        if (sweep, banded) not in self._options:
            if sweep not in self._estimates:
                self._estimates[sweep] = self.estimate(sweep, self.estimator)
            estimate, pin = self._estimates[sweep], self.pins(sweep)
            tiles = [pin.tile] if pin.tile is not None else estimate.tiles(pin.label, banded)
            if not tiles or not (pin.must_split or pin.tile is not None):
                tiles.append({})
            self._options[sweep, banded] = _front(estimate.option(tile, pin.keep) for tile in tiles)
        return self._options[sweep, banded]


def _front(options: Iterable[Option]) -> list[Option]:
    """The fastest first, leaving out those that save nothing over a faster one."""
    front: list[Option] = []
    for option in sorted(options, key=lambda option: option.seconds):
        rivals = (o for o in front if o.tile and option.consumed <= o.consumed)
        if not any(o.memory <= option.memory and o.elements <= option.elements for o in rivals):
            front.append(option)
    return front
