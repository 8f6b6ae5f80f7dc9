"""Whether a model does the same at every length, and how each recording ends.

A graph has one length, and the operators' rules say what it does at others. Where the model can be
asked for other lengths too, it has the last word.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..errors import InputError, ModelError
from ..ir import AbstractTensor, AnfNode, ShapeError
from .layers import TooShortError, refused
from .models import Model
from .timeline import Timeline

_NEAR = 256
"""How many lengths in a row are searched for one at which a module's Python goes another way."""

_MOST_ROWS = 1 << 23
"""The most rows of any layer in a timeline that is asked for: a resize makes a table of them."""

_ENDLESS = 1 << 24
"""So many periods are more than a model would cut its recording to."""


class Lengths:
    """`timeline` is the usual one. Raises ModelError if a longer recording would have other rows,
    apart from those at its end."""

    def __init__(self, model: Model) -> None:
        self.model, self.timeline = model, model.usual_timeline()
        self._require_growth()
        endings = self._odd_endings()
        self.is_regular = not endings
        """Whether long recordings end as the timeline says, whatever they leave of a period."""
        if self.is_regular:
            self.timeline.rule_out_lengths()
        paddings = (layer.padding for each in endings for layer in each.growing.values())
        if any(padding and padding.mode == "reflect" for padding in paddings):
            self.timeline.spare = self.timeline.period
        self.odd_when_short = self._odd_when_short()
        """A node that does something else in a short recording."""

    def stand_in(self, length: int) -> int:
        """The length whose timeline ends as a recording of `length` ticks does."""
        usual = self.timeline.length
        if length < usual and (self.odd_when_short or self.model.branches_at(length)):
            return length
        return self._with_remainder(length)

    def ending(self, length: int) -> Timeline:
        """For a `stand_in`. Raises InputError if it does not go on from the usual timeline."""
        usual = self.timeline
        if length >= usual.length:
            other = usual if length == usual.length else self._longer(length - usual.length)
        else:
            try:
                other = self.model.timeline(length)
            except (InputError, ModelError):  # too short to tell crops from cuts
                return self.ending(self._with_remainder(length))
        if other is not usual and (node := usual.difference(other)):
            raise InputError(f"{node.name!r} would have made other rows from the start")
        return other

    def _with_remainder(self, length: int) -> int:
        usual = self.timeline.length
        return usual if self.is_regular else usual + (length - usual) % self.timeline.period

    def _longer(self, more: int) -> Timeline:
        """At the model's longest, a shorter recording with the same remainder stands in."""
        length, period = self.timeline.length, self.timeline.period
        try:
            return self.model.timeline(length + more)
        except InputError:
            periods = 2 * (more // period) or 1
            return self.model.timeline(length + more - periods * period)

    def _odd_endings(self) -> list[Timeline]:
        """Timelines that end otherwise than the usual one would, as by padding up to a stride."""
        usual, period, endings = self.timeline, self.timeline.period, []
        half = period * (usual.length // period // 2 | 1)
        for more in sorted({half, 1 % period, period - 1, *self._branches()} - {0}):
            try:
                other = self._longer(more)
            except (InputError, TooShortError):
                continue
            misfit = self._misfit(other)
            if node := usual.difference(other) or (None if more % period else misfit):
                raise _depends_on_length(node)
            endings += [other] if misfit else []
        return endings

    def _branches(self) -> Iterator[int]:
        """How many more ticks send a module's Python another way: a few, and many."""
        usual = self.timeline
        most = _MOST_ROWS // max(layer.rate for layer in usual.growing.values())
        doubling = (usual.period << n for n in range((most // usual.period).bit_length()))
        for mores in (range(1, _NEAR), doubling):
            yield next((more for more in mores if self.model.branches_at(usual.length + more)), 0)

    def _require_growth(self) -> None:
        """A slice that keeps all of a short recording is not in its graph."""
        usual, model = self.timeline, self.model
        try:
            shapes = model.shapes(usual.length + _ENDLESS * usual.period)
            graph = model.with_shapes(model.graph, shapes)
        except InputError:
            return

        def is_short(node: AnfNode) -> bool:
            like = node.abstract
            is_known = isinstance(like, AbstractTensor) and like.is_static
            return is_known and max(node.tensor.sizes, default=0) < _ENDLESS // 2

        if any(map(is_short, graph.outputs)):
            cuts = [x for x in graph.cnodes() if is_short(x) and not all(map(is_short, x.args[:1]))]
            raise _depends_on_length(cuts[-1])

    def _odd_when_short(self) -> AnfNode | None:
        """The shortest recording that shows what the model does is asked for."""
        usual, length = self.timeline, self.timeline.period
        while (length := 4 * length) < usual.length:
            if self.model.admits(short := length + usual.length % usual.period):
                with contextlib.suppress(InputError, ModelError):
                    other = self.model.timeline(short)
                    return usual.difference(other) or self._misfit(other)
        return None

    def _misfit(self, other: Timeline) -> AnfNode | None:
        """A node whose length in `other` is not what the usual timeline says."""
        try:
            twin = self.timeline.at(other.length)
        except ShapeError:
            return self.timeline.graph.outputs[0]
        mine, theirs = ([*each.kept, *each.graph.outputs] for each in (self.timeline, other))
        pairs = zip(mine, theirs, strict=False)
        return next((a for a, b in pairs if twin[a].abstract != b.abstract), None)


def _depends_on_length(node: AnfNode) -> ModelError:
    return ModelError(f"{refused(node)}: it depends on the length of the recording")
