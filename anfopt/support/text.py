"""Text from files, made safe for a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names come from files: a control character in one is shown, not obeyed."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
