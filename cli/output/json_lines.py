"""What `--json` prints. Needs no rich, which an agent's host may lack."""

import json
import re
import sys
from collections.abc import Iterable

import msgspec


def print_json(figures: object) -> None:
    """In ASCII, which every locale can write, and at once, for a script that reads along."""
    text = json.dumps(msgspec.to_builtins(figures))
    finite = json.loads(text, parse_constant=lambda _: None)  # JSON has no infinity and no NaN.
    print(json.dumps(finite), flush=True)


def print_encoded(lines: Iterable[bytes]) -> None:
    """Lines that are JSON in UTF-8 already. JSON lets the controls from U+007F on go unescaped."""
    for line in lines:
        text = re.sub("[\x7f-\x9f]", lambda c: f"\\u{ord(c[0]):04x}", line.decode())
        sys.stdout.buffer.write(text.encode())
