"""The ANF IR: nodes, graphs, abstracts, the manager, the verifier and the text form."""

from .abstract import (
    Abstract,
    AbstractOpaque,
    AbstractScalar,
    AbstractState,
    AbstractTensor,
    AbstractTuple,
    as_tensor,
    compatible,
    items_of,
    with_extents,
)
from .errors import IRError, ParseError, ShapeError
from .manager import FuncGraphManager
from .node import (
    AnfNode,
    CNode,
    FuncGraph,
    Parameter,
    ValueNode,
    callee_of,
    graph_of,
    remembered,
    toposort,
    weight_of,
)
from .parser import parse
from .primitive import Depend, MakeTuple, Primitive, Return, Shares, TupleGetItem
from .printer import to_text, weight_names
from .record import Record
from .size import Dim, Extent, Size
from .verify import verify
from .weight import Weight

__all__ = [
    "Abstract",
    "AbstractOpaque",
    "AbstractScalar",
    "AbstractState",
    "AbstractTensor",
    "AbstractTuple",
    "AnfNode",
    "CNode",
    "Depend",
    "Dim",
    "Extent",
    "FuncGraph",
    "FuncGraphManager",
    "IRError",
    "MakeTuple",
    "Parameter",
    "ParseError",
    "Primitive",
    "Record",
    "Return",
    "ShapeError",
    "Shares",
    "Size",
    "TupleGetItem",
    "ValueNode",
    "Weight",
    "as_tensor",
    "callee_of",
    "compatible",
    "graph_of",
    "items_of",
    "parse",
    "remembered",
    "to_text",
    "toposort",
    "verify",
    "weight_names",
    "weight_of",
    "with_extents",
]
