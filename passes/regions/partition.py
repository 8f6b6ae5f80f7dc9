"""Divides a graph into sweeps and whole nodes, given the tensors that are to be kept."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from anfopt.ir import AnfNode, CNode, FuncGraph
from anfopt.ops import Reduction

from .axes import Flows, joins
from .sweep import Output, Sweep

Task = Sweep | CNode
"""A sweep, or a node that runs whole."""


class _Group(NamedTuple):
    nodes: list[CNode]
    outputs: list[Output]


class _Level(NamedTuple):
    """Sweeps for some outputs. They stay right while they compute no node that is stored, and
    all those that they `read` are."""

    sweeps: list[Sweep]
    computed: frozenset[CNode]
    read: frozenset[CNode]


def inputs_of(task: Task) -> Sequence[AnfNode]:
    return task.sources if isinstance(task, Sweep) else task.args


def results_of(task: Task) -> list[CNode]:
    return [output.result for output in task.outputs] if isinstance(task, Sweep) else [task]


class Partition:
    """Knows along which edges rows can stream.

    `home` gives each node that may be streamed its region's number and the axes that it must
    be cut along. Rows stream between nodes of one home. Any other edge needs a whole tensor,
    except that a reduction gathers its result from the strips of its operand.
    """

    def __init__(
        self,
        graph: FuncGraph,
        flows: Mapping[str, Flows],
        home: Mapping[CNode, tuple[int, tuple[str, ...]]],
    ) -> None:
        self.order = graph.cnodes()
        self.returned = {graph.output, *getattr(graph.output, "args", ())}
        self.outputs = graph.outputs
        self.position: dict[AnfNode, int] = {node: i for i, node in enumerate(self.order)}
        self.flows, self.home = flows, home
        self.home = home = {node: at for node, at in home.items() if not self._only_gathers(node)}
        self.links = {node: self._links(node) for node in self.order if node in home}
        self.gathers: dict[CNode, CNode] = {}
        self.users: dict[AnfNode, list[CNode]] = collections.defaultdict(list)
        self.whole: set[AnfNode] = {graph.output}
        self._reads: list[tuple[CNode, list[tuple[CNode, bool]]]] = []
        for node in self.order:
            args = [arg for arg in dict.fromkeys(node.args) if isinstance(arg, CNode)]
            links = self.links.get(node, ())
            if node not in home and isinstance(node.callee, Reduction) and args and args[0] in home:
                self.gathers[node] = args[0]
            else:
                self.whole.update(arg for arg in args if arg not in links)
            for arg in args:
                self.users[arg].append(node)
            self._reads.append((node, [(arg, arg in links) for arg in args]))
        self._sweeps: dict[tuple[frozenset[CNode], frozenset[Output]], Sweep] = {}
        self._levels: dict[tuple[Output, ...], list[_Level]] = collections.defaultdict(list)

    def tasks(self, kept: Set[CNode]) -> list[Task]:
        """What to run, in order, if the `kept` tensors are made whole before anything reads them.

        A node that several sweeps need, and that is not kept, is computed in each.
        """
        level: dict[AnfNode, int] = {}
        by_level: dict[int, list[Output]] = collections.defaultdict(list)
        tasks: list[Task] = []
        for node, reads in self._reads:
            if node in self.gathers:
                level[node] = level[self.gathers[node]]
                by_level[level[node]].append(Output(self.gathers[node], node))
                continue
            depth = 0
            for arg, linked in reads:
                if (after := level[arg] + (not linked or arg in kept)) > depth:
                    depth = after
            level[node] = depth
            if node not in self.links:
                tasks.append(node)
            elif node in kept or node in self.whole:
                by_level[depth].append(Output(node))
        stored = set[CNode]()
        for _, outputs in sorted(by_level.items()):
            tasks += self._level(outputs, stored).sweeps
            stored.update(output.result for output in outputs)
        return self._ordered(tasks)

    def without_recomputing(self, kept: Set[CNode], among: Collection[CNode]) -> frozenset[CNode]:
        """`kept`, and what else must be kept so that none of `among` is computed twice."""
        kept = {*kept, *(node for node in self.gathers.values() if node in among)}
        kept -= {node for node in kept if all(user in self.gathers for user in self.users[node])}
        while True:
            sweeps = [task for task in self.tasks(kept) if isinstance(task, Sweep)]
            times = collections.Counter(node for sweep in sweeps for node in sweep.nodes)
            more = {
                node
                for node, count in times.items()
                if count > 1 and node in among and any(times[u] < count for u in self.users[node])
            }
            if more <= kept:
                return frozenset(kept)
            kept |= more

    def _level(self, outputs: list[Output], stored: Set[CNode]) -> _Level:
        """A search changes one tensor at a time, which leaves most levels as they were."""
        known = self._levels[tuple(outputs)]
        for level in reversed(known):
            if level.read <= stored and level.computed.isdisjoint(stored):
                return level
        sweeps = self._connected(outputs, stored)
        computed = frozenset[CNode]().union(*(sweep.nodes for sweep in sweeps))
        read = frozenset[CNode]().union(*map(self.links.__getitem__, computed)) - computed
        known.append(_Level(sweeps, computed, read))
        return known[-1]

    def _connected(self, outputs: list[Output], stored: Set[CNode]) -> list[Sweep]:
        """Sweeps that compute `outputs` from stored tensors. Outputs that share work share one."""
        owner: dict[CNode, _Group] = {}
        for output in outputs:
            group, stack = _Group([], [output]), [output.node]
            while stack:
                node = stack.pop()
                other = owner.get(node)
                if other is None:
                    owner[node] = group
                    group.nodes.append(node)
                    stack += itertools.filterfalse(stored.__contains__, self.links[node])
                elif other is not group:
                    small, group = sorted((group, other), key=lambda each: len(each.nodes))
                    owner.update(dict.fromkeys(small.nodes, group))
                    group.nodes.extend(small.nodes)
                    group.outputs.extend(small.outputs)
        groups = {id(owner[node]): owner[node] for node, _ in outputs}
        return [self._sweep(*group) for group in groups.values()]

    def _only_gathers(self, node: CNode) -> bool:
        """Whether it is a reduction that is cut another way than its operand, say by channel."""
        if not isinstance(node.callee, Reduction) or not isinstance(x := node.args[0], CNode):
            return False
        return x in self.home and self.home[x][0] == self.home[node][0] and not self._links(node)

    def _links(self, node: CNode) -> tuple[CNode, ...]:
        home = self.home[node]
        broken = {
            edge.arg
            for label in home[1]
            for edge in self.flows[label][node].edges
            if not joins(edge, self.flows[label])
        }
        args = (arg for arg in dict.fromkeys(node.args) if isinstance(arg, CNode))
        return tuple(arg for arg in args if arg not in broken and self.home.get(arg) == home)

    def _sweep(self, nodes: Iterable[CNode], outputs: Iterable[Output]) -> Sweep:
        """Equal sweeps are one object, so that their estimates can be cached."""
        key = frozenset(nodes), frozenset(outputs)
        if key not in self._sweeps:
            self._sweeps[key] = Sweep(
                tuple(sorted(key[0], key=self.position.__getitem__)),
                tuple(sorted(key[1], key=lambda output: self.position[output.result])),
                self.flows,
            )
        return self._sweeps[key]

    def _ordered(self, tasks: list[Task]) -> list[Task]:
        """In the source's order, as far as the tasks' inputs allow."""
        maker: dict[AnfNode, Task] = {node: task for task in tasks for node in results_of(task)}
        order: dict[Task, None] = {}
        for node in sorted(maker, key=self.position.__getitem__):
            stack = [maker[node]]
            while stack:
                task = stack.pop()
                if task not in order:
                    needed = filter(None, map(maker.get, inputs_of(task)))
                    waits = [other for other in needed if other not in order]
                    if waits:
                        stack += [task, *reversed(waits)]
                    else:
                        order[task] = None
        return list(order)
