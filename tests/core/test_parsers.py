"""Whatever is typed or stored, a parser of ours gives a value or names what is wrong."""

import contextlib
import dataclasses
import io
import json
import math
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.stores import records_of
from trimfleet.agent.config import AgentConfig
from trimfleet.client.traces.reading import read_trace
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import MANIFEST, Manifest, Port, read_manifest
from trimfleet.core.text import size_text, units
from trimfleet.core.text.config import read_config
from trimfleet.core.text.moments import parse_moment
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data import records
from trimfleet.scheduler.data.pool import Pool
from trimfleet.transport.channels import addresses_in

PIECES = [
    *"0179.,-+ =x/:_e%\n\0²٣",
    "1" * 5000,
    "inf",
    "nan",
    "s",
    "min",
    "kWh",
    "GiB",
    "unix:",
    "cuda:sm_",
    "2026-03-01",
]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
scalars = (
    st.booleans()
    | st.integers(-2, 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
values = scalars | st.lists(scalars, max_size=2)
PARSERS = [
    each for name, each in (vars(units) | vars(size_text)).items() if name.startswith("parse_")
]


@contextlib.contextmanager
def holding(name, text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        yield Path(folder, name)


@st.composite
def damaged(draw, sound):
    """With one value, at any depth, dropped or replaced."""
    whole = place = json.loads(json.dumps(sound))
    while True:
        key = draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and draw(st.booleans())):
            break
        place = place[key]
    if draw(st.booleans()):
        del place[key]
    else:
        place[key] = draw(values | st.none() | st.just({}))
    return json.dumps(whole)


@settings(max_examples=400)
@given(texts)
def test_quantities_shapes_and_addresses(text):
    for parse in (*PARSERS, parse_moment, addresses_in):
        with contextlib.suppress(BadInputError):
            found = parse(text)
            assert not isinstance(found, int | float) or 0 < found < math.inf


@pytest.mark.parametrize("kind", [AgentConfig, SchedulerConfig, Pool])
@settings(max_examples=150)
@given(data=st.data())
def test_configs(kind, data):
    key, value = data.draw(st.sampled_from(kind.__struct_fields__)), data.draw(values)
    text = '[[pools]]\nname = "p"\n' * (kind is Pool) + f"{key} = {json.dumps(value)}"
    with holding("c.toml", text) as path, contextlib.suppress(BadInputError):
        config = read_config(SchedulerConfig if kind is Pool else kind, path, {"listen": "unix:a"})
        config.validate()
        assert config.listen == "unix:a"


@given(damaged(msgspec.to_builtins(records_of("c", 1)[0])))
def test_a_damaged_record_costs_only_itself(line):
    (sound,) = records_of("c", 1)
    first, second = records.from_lines(io.BytesIO(f"{line}\n".encode() + records.to_lines([sound])))
    assert second == sound and (isinstance(first, records.Record) or first.startswith("line 1: "))


SOUND = Manifest(
    (Port("x", (1, 3), "float32"),),
    (),
    2,
    "m",
    ["f"],
    "c",
    "v",
    "d",
    {"a": "b"},
    [{}],
    "",
    False,
    True,
)


@settings(max_examples=200)
@given(damaged(json.loads(SOUND.dumps())))
def test_manifests(text):
    with holding(MANIFEST, text) as path, contextlib.suppress(BadInputError):
        found = dataclasses.asdict(read_manifest(path.parent))
        assert msgspec.convert(found, Manifest)  # Every field has its type.


@given(st.lists(texts, max_size=4).map("\n".join))
def test_traces(text):
    with holding("t.csv", text) as path, contextlib.suppress(BadInputError):
        assert 0 < read_trace(path).rate < math.inf
