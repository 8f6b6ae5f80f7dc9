"""Tools for testing passes and operators: random graphs and strategies, and assertions."""

try:
    import hypothesis as _hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    advice = "anfopt.testing needs the package 'hypothesis': pip install 'anfopt[testing]'"
    raise ModuleNotFoundError(advice, name=error.name) from None

from .assertions import assert_equivalent, assert_region_rule
from .locality import assert_local
from .pass_checks import assert_pass
from .random_graphs import graphs
from .random_strategies import strategies

__all__ = [
    "assert_equivalent",
    "assert_local",
    "assert_pass",
    "assert_region_rule",
    "graphs",
    "strategies",
]
