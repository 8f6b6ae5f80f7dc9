"""The primitives, by family. Each holds its rules and costs, and how it is read and written."""

from . import scatter, sizes  # noqa: F401  (they have only rules)
from .atomic import InplaceAssign, Load, ZeroFill
from .attention import Attention
from .base import Need, Op, Piece, Refusal
from .cast import Cast
from .collectives import (
    AllGather,
    AllReduce,
    Broadcast,
    Collective,
    CollectiveReduce,
    Receive,
    ReduceScatter,
    Send,
)
from .conv import Conv, ConvBase, ConvTranspose, is_depthwise
from .custom import Custom
from .evaluate import evaluate, inline
from .expand import Expand, ExpandTo
from .foreign import Foreign
from .foreign_onnx import OnnxOp
from .gradients import ReduceGradient
from .grid import GridSample
from .groups import Group
from .interpolate import Resize
from .lanes import ArgReduce, LayerNorm, Softmax
from .layout import Concat, Crop, Flip, Slice
from .loop import Loop, Stage, Window
from .matrix import Linear, MatMul
from .measures import Ruler, Sizes
from .norm import BatchNorm, GroupNorm, Normalize, NormTerms
from .open_loop import OpenLoop
from .pad import Border, Pad
from .pieces import node_type, piece_of, rows_of
from .pointwise import Pointwise
from .pool import AvgPool, MaxPool
from .quantize import Dequantize, Quantize
from .recurrent import Recurrent
from .rescale import Rescale
from .reshape import Permute, Regroup, Reshape
from .resize import Upsample
from .sampling import Sampling
from .shuffle import PixelShuffle, PixelUnshuffle
from .state import Effects, InitialState, UpdateState
from .statistics import MergeMoments, Moments, Reduce, Reduction
from .take import Take
from .unfold import Unfold
from .warp import Count, Warp

__all__ = [
    "AllGather",
    "AllReduce",
    "ArgReduce",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Border",
    "Broadcast",
    "Cast",
    "Collective",
    "CollectiveReduce",
    "Concat",
    "Conv",
    "ConvBase",
    "ConvTranspose",
    "Count",
    "Crop",
    "Custom",
    "Dequantize",
    "Effects",
    "Expand",
    "ExpandTo",
    "Flip",
    "Foreign",
    "GridSample",
    "Group",
    "GroupNorm",
    "InitialState",
    "InplaceAssign",
    "LayerNorm",
    "Linear",
    "Load",
    "Loop",
    "MatMul",
    "MaxPool",
    "MergeMoments",
    "Moments",
    "Need",
    "NormTerms",
    "Normalize",
    "OnnxOp",
    "Op",
    "OpenLoop",
    "Pad",
    "Permute",
    "Piece",
    "PixelShuffle",
    "PixelUnshuffle",
    "Pointwise",
    "Quantize",
    "Receive",
    "Recurrent",
    "Reduce",
    "ReduceGradient",
    "ReduceScatter",
    "Reduction",
    "Refusal",
    "Regroup",
    "Rescale",
    "Reshape",
    "Resize",
    "Ruler",
    "Sampling",
    "Send",
    "Sizes",
    "Slice",
    "Softmax",
    "Stage",
    "Take",
    "Unfold",
    "UpdateState",
    "Upsample",
    "Warp",
    "Window",
    "ZeroFill",
    "evaluate",
    "inline",
    "is_depthwise",
    "node_type",
    "piece_of",
    "rows_of",
]
