"""Builds the graph of every rank, with the messages between them.

All ranks take part in the messages in one common order, so none can wait for another in a
circle. The messages about a tensor all pass before anything reads it: then the ranks compute side
by side, and each is free to overwrite its own piece.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anfopt.analysis.storage import is_parked
from anfopt.ir import (
    AbstractTuple,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    TupleGetItem,
    ValueNode,
    callee_of,
)
from anfopt.ops import (
    AllGather,
    Border,
    CollectiveReduce,
    Concat,
    Effects,
    Foreign,
    Group,
    Loop,
    Pad,
    Pointwise,
    Receive,
    Send,
    Slice,
)
from anfopt.passbase import Ranks

from .placement import Box, Join, Leaf, Placement, Tree, leaves, sizes_of, whole
from .windows import Parts, loop_over


class Piece(NamedTuple):
    """The box of an output that a rank makes."""

    rank: int
    start: tuple[int, ...]
    sizes: tuple[int, ...]


class Localized(NamedTuple):
    """Each of `graphs` returns, output by output, its `pieces` of it; or, where there are none,
    all of it (None if the rank does not get it). What follows those only keeps effects alive."""

    graphs: list[FuncGraph]
    pieces: list[list[Piece]]


class _Rank:
    """One rank's graph, as far as it is built."""

    def __init__(self) -> None:
        self.made: dict[AnfNode, AnfNode] = {}
        self.received: dict[Leaf, AnfNode] = {}
        self.effects = Effects()

    def value(self, tree: Tree) -> AnfNode:
        if isinstance(tree, Join):
            return self.parts(tree, tree.axis).joined()
        return self.received.get(tree) or self.cut(tree)

    def parts(self, tree: Tree, axis: int, first: int = 0) -> Parts:
        trees = tree.parts if isinstance(tree, Join) and tree.axis == axis else (tree,)
        return Parts(tuple(map(self.value, trees)), axis, first)

    def cut(self, leaf: Leaf, copied: bool = False) -> AnfNode:
        node = self.made.get(leaf.node, leaf.node)
        for axis, (lo, hi) in enumerate(leaf.box):
            if hi - lo < node.tensor.sizes[axis]:
                op = Border(axis, lo, hi) if copied else Slice(axis, lo, hi)
                node = CNode(op, [node], name=leaf.node.name)
        return node


def localize(graph: FuncGraph, ranks: Ranks) -> Localized:
    """The graphs share the parameters of `graph`, and read only the rows of them that they need."""
    return _Builder(graph, ranks).build()


class _Builder:
    def __init__(self, graph: FuncGraph, ranks: Ranks) -> None:
        self.graph, self.place = graph, Placement(graph)
        self.ranks = [_Rank() for _ in range(ranks.count)]
        self.readers = {0} if ranks.gather == "first" else set(range(ranks.count))
        self.runs_on: dict[AnfNode, set[int]] = collections.defaultdict(set)
        self.messages: dict[AnfNode, dict[tuple[Box, int], None]] = collections.defaultdict(dict)
        """For a node with an owner: the boxes of it that other ranks still have to be sent."""
        self.wanted_whole: dict[AnfNode, set[int]] = collections.defaultdict(set)
        self.gathered: set[AnfNode] = set()
        self.shared: set[AnfNode] = set()

    def build(self) -> Localized:
        outputs, checks = self._outputs()
        pieces = [self._pieces(output) for output in outputs]
        unsharded = [output for output, found in zip(outputs, pieces, strict=True) if not found]
        # Each rank has its own inputs and buffers, and so makes the writes to them.
        everyone = set(range(len(self.ranks)))
        takers = {n: everyone if _writes(n) else self.readers for n in (*unsharded, *checks)}
        self._plan(takers)
        for node in self.place.order:
            if node in self.place.terms:
                self._reduce(node)
            elif node not in self.place.virtual:
                self._share(node.args)
                for number in sorted(self.runs_on[node]):
                    self._compute(node, number)
        self._share([*unsharded, *checks])
        graphs = []
        for number, rank in enumerate(self.ranks):
            items: list[AnfNode] = []
            for output, found in [*zip(outputs, pieces, strict=True), *((c, []) for c in checks)]:
                items += [rank.cut(leaf) for leaf, piece in found if piece.rank == number]
                if not found:
                    gets = number in takers[output]
                    items.append(self._whole(output, number) if gets else ValueNode(None))
            result = CNode(MakeTuple(), [*items, *filter(None, [rank.effects.state])])
            graphs.append(FuncGraph(self.graph.name, self.graph.parameters, result))
        return Localized(graphs, [[piece for _, piece in found] for found in pieces])

    def _outputs(self) -> tuple[list[AnfNode], list[AnfNode]]:
        """The flat outputs, and the effects that hang on them."""
        checks: list[AnfNode] = []

        def bare(node: AnfNode) -> AnfNode:
            while isinstance(node, CNode) and isinstance(node.callee, Depend):
                checks.extend(node.args[1:])
                node = node.args[0]
            return node

        result = bare(self.graph.output)
        if isinstance(result, CNode) and isinstance(result.callee, MakeTuple):
            return [bare(arg) for arg in result.args], checks
        if not isinstance(result.abstract, AbstractTuple):
            return [result], checks
        items = [CNode(TupleGetItem(i), [result]) for i in range(len(result.abstract.items))]
        self.place.order += items
        return list(items), checks

    def _pieces(self, output: AnfNode) -> list[tuple[Leaf, Piece]]:
        if not self.place.is_spread(output):
            return []
        found = list(leaves(self.place.resolve(output, whole(output))))
        owner = self.place.owner
        if not all(leaf.node in owner for leaf, _ in found):
            return []
        return [(leaf, Piece(owner[leaf.node], start, sizes_of(leaf))) for leaf, start in found]

    def _plan(self, results: Mapping[AnfNode, set[int]]) -> None:
        """From the results back: which ranks run each node, and what they need from others."""
        for result, takers in results.items():
            for number in takers:
                self._want(self.graph.return_node, result, number)
        for node in reversed(self.place.order):
            if node in self.place.virtual:
                self._want_whole(node)
            elif node not in self.place.terms:
                if node in self.place.owner:
                    self.runs_on[node] = {self.place.owner[node]}
                for number in sorted(self.runs_on[node]):
                    for arg in dict.fromkeys(node.args):
                        self._want(node, arg, number)

    def _want(self, user: CNode, arg: AnfNode, number: int) -> None:
        if self.place.owner.get(arg) == number:
            return
        if not self.place.is_spread(arg):
            self.runs_on[arg].add(number)
            return
        axis, box = self.place.needed(user, arg, number)
        if axis is None and arg in self.place.virtual:
            self.wanted_whole[arg].add(number)
        else:
            self._want_box(arg, box, number)

    def _want_box(self, node: AnfNode, box: Box, number: int) -> None:
        for leaf, _ in leaves(self.place.resolve(node, box)):
            if leaf.node not in self.place.owner:
                self.runs_on[leaf.node].add(number)
            elif self.place.owner[leaf.node] != number:
                self.messages[leaf.node][leaf.box, number] = None

    def _want_whole(self, node: CNode) -> None:
        """Ranks that each hold one piece, and each need all of them, gather them in one call."""
        wanting, owners = self.wanted_whole[node], [self.place.owner.get(a) for a in node.args]
        if len(owners) == len(wanting) > 1 and set(owners) == wanting:
            self.gathered.add(node)
        else:
            for number in sorted(wanting):
                self._want_box(node, whole(node), number)

    def _share(self, tensors: Iterable[AnfNode]) -> None:
        messages = []
        for tensor in tensors:
            if tensor in self.shared or not self.place.is_spread(tensor):
                continue
            self.shared.add(tensor)
            if isinstance(tensor, CNode) and tensor in self.gathered:
                self._gather(tensor)
            pieces = [tensor]
            if tensor in self.place.virtual:
                pieces = [
                    leaf.node for leaf, _ in leaves(self.place.resolve(tensor, whole(tensor)))
                ]
            for node in pieces:
                for box, to in self.messages.pop(node, ()):
                    messages.append((self.place.owner[node], to, Leaf(node, box)))
        for sender, to, leaf in sorted(messages, key=lambda message: _turn(*message[:2])):
            # A view would bar overwriting the piece; a copy would fetch a parked one whole.
            rows = self.ranks[sender].cut(leaf, copied=not is_parked(leaf.node))
            name = leaf.node.name
            send = Send(peer=to, use_calc_stream=True)
            self.ranks[sender].effects.add(send, [rows], name=f"Send_{name}")
            receive = Receive(peer=sender, result=rows.tensor, use_calc_stream=True)
            self.ranks[to].received[leaf] = self.ranks[to].effects.add(receive, name=name)

    def _gather(self, node: CNode) -> None:
        op = node.callee
        assert isinstance(op, Concat)
        axis, owners = op.axis, tuple(self.place.owner[arg] for arg in node.args)
        sizes = [arg.tensor.sizes[axis] for arg in node.args]
        gather = AllGather(axis=axis, group=self._group(owners), use_calc_stream=True)
        for number, arg, size in zip(owners, node.args, sizes, strict=True):
            rank, most = self.ranks[number], max(sizes)
            piece = rank.made[arg]
            if size < most:
                pads = ((0, most - size), *[(0, 0)] * (node.tensor.rank - axis - 1))
                piece = CNode(Pad(pads), [piece], name=node.name)
            result: AnfNode = rank.effects.add(gather, [piece], name=f"AllGather_{node.name}")
            if min(sizes) < most:
                cuts = (Slice(axis, i * most, i * most + n) for i, n in enumerate(sizes))
                result = CNode(op, [CNode(cut, [result]) for cut in cuts], name=node.name)
            rank.made[node] = result

    def _reduce(self, node: CNode) -> None:
        terms, root = self.place.terms[node], self.place.owner[node]
        self._share(terms)
        owned = collections.defaultdict(list)
        for term in terms:
            number = self.place.owner[term]
            owned[number].append(self.ranks[number].made[term])
        reduce = CollectiveReduce(
            root_id=root, group=self._group(sorted(owned)), use_calc_stream=True
        )
        for number, values in owned.items():
            rank = self.ranks[number]
            total = functools.reduce(lambda a, b: node.like(Pointwise("add"), [a, b]), values)
            if len(owned) > 1:
                total = rank.effects.add(reduce, [total], name=node.name, origins=node.origins)
            if number == root:
                rank.made[node] = total

    def _group(self, members: Sequence[int]) -> Group:
        everyone = list(members) == list(range(len(self.ranks)))
        return Group("world" if everyone else "owners", tuple(members))

    def _compute(self, node: CNode, number: int) -> None:
        if isinstance(loop := node.callee, Loop):
            sources = node.args[loop.body_count :]
            made = loop_over(node, [self._source(node, source, number) for source in sources])
        else:
            args = [self._whole(arg, number) for arg in node.args]
            made = node.like(node.callee, args, node.abstract)
        made.device = None
        self.ranks[number].made[node] = made

    def _source(self, loop: CNode, source: AnfNode, number: int) -> Parts:
        if self.place.is_spread(source) and self.place.owner.get(source) != number:
            axis, box = self.place.needed(loop, source, number)
            if axis is not None:
                return self.ranks[number].parts(self.place.resolve(source, box), axis, box[axis][0])
        return Parts((self._whole(source, number),))

    def _whole(self, node: AnfNode, number: int) -> AnfNode:
        rank = self.ranks[number]
        if self.place.is_spread(node) and node not in rank.made:
            rank.made[node] = rank.value(self.place.resolve(node, whole(node)))
        return rank.made.get(node, node)


def _writes(node: AnfNode) -> bool:
    op = callee_of(node)
    return isinstance(op, Foreign) and op.writes


def _turn(sender: int, receiver: int) -> tuple[int, int]:
    """Orders messages so that disjoint pairs talk at once: neighbours in two turns, not in N."""
    distance = abs(sender - receiver)
    return distance, min(sender, receiver) // distance % 2
