"""The built-in passes. Importing this package registers them."""

from .eliminate_concat_split import EliminateConcatSplit
from .fold_conv import FoldConv
from .operator_info import ConvInfo, OperatorInfo, OperatorInfoFactory, SplitOpKey
from .parallel import ParallelPass
from .regions import SplitRegions

__all__ = [
    "ConvInfo",
    "EliminateConcatSplit",
    "FoldConv",
    "OperatorInfo",
    "OperatorInfoFactory",
    "ParallelPass",
    "SplitOpKey",
    "SplitRegions",
]
