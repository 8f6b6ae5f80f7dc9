"""Tools for testing a pass: random graphs and strategies for hypothesis, and an assertion.

They need the `testing` extra.
"""

from .assertions import assert_equivalent
from .random_graphs import graphs
from .random_strategies import strategies

__all__ = ["assert_equivalent", "graphs", "strategies"]
