"""The clean-up passes."""

from .combined import Cleanup
from .constants import FoldConstants
from .dead_code import RemoveDeadCode
from .declarations import ApplyDeclarations
from .duplicates import MergeCommon, MergeWeights
from .identities import RemoveIdentities
from .layouts import MergeLayouts
from .shape_folding import FoldShapes

__all__ = [
    "ApplyDeclarations",
    "Cleanup",
    "FoldConstants",
    "FoldShapes",
    "MergeCommon",
    "MergeLayouts",
    "MergeWeights",
    "RemoveDeadCode",
    "RemoveIdentities",
]
