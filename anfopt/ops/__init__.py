"""The primitives, by family. Each holds its attributes, shape rule, region rule and lowering."""

from .base import Need, Op, Piece, Refusal
from .conv import Conv, ConvBase, ConvTranspose, is_depthwise
from .evaluate import evaluate, inline
from .foreign import Foreign
from .layout import Concat, Permute, Reshape, Slice
from .loop import Loop, Stage, Window
from .norm import GroupNorm, Normalize, NormTerms
from .pad import Pad
from .pieces import node_type, piece_of, rows_of
from .pointwise import BatchNorm, Cast, Pointwise
from .pool import AvgPool, MaxPool
from .resize import PixelShuffle, Upsample
from .statistics import MergeMoments, Moments, Reduce, Reduction

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Cast",
    "Concat",
    "Conv",
    "ConvBase",
    "ConvTranspose",
    "Foreign",
    "GroupNorm",
    "Loop",
    "MaxPool",
    "MergeMoments",
    "Moments",
    "Need",
    "NormTerms",
    "Normalize",
    "Op",
    "Pad",
    "Permute",
    "Piece",
    "PixelShuffle",
    "Pointwise",
    "Reduce",
    "Reduction",
    "Refusal",
    "Reshape",
    "Slice",
    "Stage",
    "Upsample",
    "Window",
    "evaluate",
    "inline",
    "is_depthwise",
    "node_type",
    "piece_of",
    "rows_of",
]
