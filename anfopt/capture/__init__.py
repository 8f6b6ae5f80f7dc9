"""Running a live torch module on the tuned runtime: `anfopt.compile`, and the backend.

Dynamo follows the module's Python and hands `backend` graphs of torch calls. `captured` runs each:
`tracing` fixes it for one call's sizes, and `plans` keeps what is planned and packed for those.
"""

from ..support.internals import needing_torch

with needing_torch():
    from .backend import backend
    from .module import compile

__all__ = ["backend", "compile"]
