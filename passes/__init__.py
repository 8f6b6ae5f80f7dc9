"""The built-in passes. Importing this package registers them."""

from .add_reduce_op import AddReduceOp
from .cleanup import (
    ApplyDeclarations,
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
from .fuse_collectives import FuseCollectives
from .fusion import AtomicAddChecker, AtomicAddClean, FuseKernels
from .operator_info import ConvInfo, OperatorInfo, OperatorInfoFactory, SplitOpKey
from .parallel import ParallelPass
from .ranks import ShardRanks
from .regions import SplitRegions
from .rewriting import RewritePass

__all__ = [
    "AddReduceOp",
    "ApplyDeclarations",
    "AtomicAddChecker",
    "AtomicAddClean",
    "Cleanup",
    "ConvInfo",
    "EliminateConcatSplit",
    "FoldConstants",
    "FoldConv",
    "FoldShapes",
    "FuseCollectives",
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
    "ShardRanks",
    "SplitOpKey",
    "SplitRegions",
]
