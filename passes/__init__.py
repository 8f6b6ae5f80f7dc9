"""The built-in passes. Importing this package registers them."""

from .cleanup import (
    Cleanup,
    FoldConstants,
    FoldShapes,
    MergeCommon,
    MergeLayouts,
    MergeWeights,
    RemoveDeadCode,
    RemoveIdentities,
)
from .eliminate_concat_split import EliminateConcatSplit
from .fold_conv import FoldConv
from .fusion import AtomicAddChecker, AtomicAddClean, FuseKernels
from .operator_info import ConvInfo, OperatorInfo, OperatorInfoFactory, SplitOpKey
from .parallel import ParallelPass
from .regions import SplitRegions
from .rewriting import RewritePass

__all__ = [
    "AtomicAddChecker",
    "AtomicAddClean",
    "Cleanup",
    "ConvInfo",
    "EliminateConcatSplit",
    "FoldConstants",
    "FoldConv",
    "FoldShapes",
    "FuseKernels",
    "MergeCommon",
    "MergeLayouts",
    "MergeWeights",
    "OperatorInfo",
    "OperatorInfoFactory",
    "ParallelPass",
    "RemoveDeadCode",
    "RemoveIdentities",
    "RewritePass",
    "SplitOpKey",
    "SplitRegions",
]
