"""What `--json` prints. Needs no rich, which an agent's host may lack."""

import json

import msgspec


def print_json(figures: object) -> None:
    """In ASCII, which every locale can write, and at once, for a script that reads along."""
    text = json.dumps(msgspec.to_builtins(figures))
    finite = json.loads(text, parse_constant=lambda _: None)  # JSON has no infinity and no NaN.
    print(json.dumps(finite), flush=True)
