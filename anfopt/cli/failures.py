"""What the command says of an error, and exits with."""

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "Cannot allocate memory")


def explained(error: Exception) -> tuple[int, str]:
    from ..errors import AnfoptError
    from ..support.internals import version_error

    error = version_error(error) or error
    if isinstance(error, AnfoptError):
        return error.exit_status, str(error)
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return 2, f"out of memory{': ' if text else ''}{text}"
    if isinstance(error, OSError):
        return 2, text
    return 2, f"{type(error).__name__}: {text} (set ANFOPT_TRACEBACK=1 to see where)"
