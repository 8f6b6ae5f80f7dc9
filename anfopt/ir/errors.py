"""The root of anfopt's exceptions, and those that the IR raises."""


class AnfoptError(Exception):
    """A failure whose message is complete enough to show without a traceback."""

    exit_status = 2


class IRError(AnfoptError):
    """A graph, or an edit to one, breaks a rule of the IR."""


class ShapeError(IRError):
    """An operator cannot take operands of these types or shapes."""


class ModelError(AnfoptError):
    """A model cannot be read, run or written."""


class DeclarationError(AnfoptError):
    """What a plugin declares of an operator is malformed, or is not what the operator does."""


class RankError(AnfoptError):
    """There is no process group, it does not suit the job, or another rank did not answer."""


class ParseError(IRError):
    """A text is not a well-formed graph. The message gives the line and column."""
