"""What the rules know of shapes."""

from __future__ import annotations

from anfopt.analysis.shapes import Shapes
from anfopt.pattern import Match


def shapes_of(match: Match) -> Shapes:
    """The analysis of the graph that is being rewritten."""
    return match.memo(_analysis)


def _analysis(match: Match) -> Shapes:
    return Shapes(match.editor.manager.root)
