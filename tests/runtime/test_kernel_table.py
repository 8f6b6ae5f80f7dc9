import re
from pathlib import Path

from anfopt import runtime


def test_only_the_table_of_devices_tells_them_apart():
    asks = re.compile(r"from \.(cpu|cuda)|torch\.cuda|\.is_(cpu|cuda)|[=!]= \"(cpu|cuda)|\.type\b")
    files = Path(runtime.__file__).parent.glob("*.py")
    assert [path.name for path in files if asks.search(path.read_text())] == ["devices.py"]
