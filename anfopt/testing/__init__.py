"""Tools for testing passes and operators: random graphs and strategies, and assertions.

They need the `testing` extra.
"""

from .assertions import assert_equivalent, assert_region_rule
from .locality import assert_local
from .random_graphs import graphs
from .random_strategies import strategies

__all__ = ["assert_equivalent", "assert_local", "assert_region_rule", "graphs", "strategies"]
