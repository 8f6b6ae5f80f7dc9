"""Whether a model does the same at every length, and how each recording ends.

A graph has one length, and the operators' rules say what it does at others. Where the model can be
asked for other lengths too, it has the last word.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..errors import InputError, ModelError
from ..ir import AnfNode
from .layers import CutError, TooShortError, refused
from .models import Model
from .timeline import Timeline

_NEAR = 256
"""How many lengths in a row are searched for one at which a module's Python goes another way."""

_MOST_ROWS = 1 << 22
"""The most rows of any layer for which a module's Python is run: it may loop over them."""

_ENDLESS = 1 << 24
"""So many periods are more than a model would cut its recording to."""


class Lengths:
    """`timeline` is the usual one. Raises ModelError if a longer recording would have other rows,
    apart from those at its end."""

    def __init__(self, model: Model) -> None:
        self.model, self.timeline = model, model.usual_timeline()
        model.require_proof()
        self._require_same_when_longest()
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
            misfit = usual.misfit(other)
            if node := usual.difference(other) or (None if more % period else misfit):
                raise _depends_on_length(node)
            endings += [other] if misfit else []
        return endings

    def _branches(self) -> Iterator[int]:
        """How many more ticks send a module's Python another way: a few, and many."""
        usual = self.timeline.length
        for mores in (range(1, _NEAR), filter(self._is_exportable, self._doublings())):
            yield next((more for more in mores if self.model.branches_at(usual + more)), 0)

    def _doublings(self) -> list[int]:
        return [self.timeline.period << n for n in range(_ENDLESS.bit_length())]

    def _is_exportable(self, more: int) -> bool:
        return more * max(layer.rate for layer in self.timeline.growing.values()) <= _MOST_ROWS

    def _require_same_when_longest(self) -> None:
        """A cap, or a mask of positions, may leave no trace in a short recording. The graphs
        are not cleaned, since that goes by constants which are folded only while they are small."""
        for more in reversed(self._doublings()):
            length = self.timeline.length + more
            if self._is_exportable(more) or self.model.admits(length):
                try:
                    other = self.model.timeline(length, cleaned=False)
                except InputError:
                    continue
                except CutError as error:
                    raise _depends_on_length(error.cut) from error
                usual = self.model.timeline(self.timeline.length, cleaned=False)
                if node := usual.difference(other) or usual.misfit(other):
                    raise _depends_on_length(node)
                return

    def _odd_when_short(self) -> AnfNode | None:
        """The shortest recording that shows what the model does is asked for."""
        usual, length = self.timeline, self.timeline.period
        while (length := 4 * length) < usual.length:
            if self.model.admits(short := length + usual.length % usual.period):
                with contextlib.suppress(InputError, ModelError):
                    other = self.model.timeline(short)
                    return usual.difference(other) or usual.misfit(other)
        return None


def _depends_on_length(node: AnfNode) -> ModelError:
    return ModelError(f"{refused(node)}: it depends on the length of the recording")
