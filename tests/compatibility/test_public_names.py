import inspect
import typing

import pytest
from compatibility.public_names import (
    LISTING,
    broken,
    is_data,
    lacking,
    listing,
    members_of,
    public_objects,
)


@pytest.fixture(scope="module")
def now():
    return listing()


def test_no_public_name_is_gone(now):
    gone = broken(LISTING.read_text(), now)
    assert not gone, "Users rely on these, so keep them beside any new name:\n" + "\n".join(gone)


def test_every_public_name_is_listed(now):
    new = lacking(now, LISTING.read_text())
    assert not new, "If these are to be kept for good, run `make baseline`:\n" + "\n".join(new)


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        ("f(a, b=, c=, *, e=, d=)", False),
        ("f(a=, b=, *, d=)", False),
        ("f(a, *, d=)", True),
        ("f(a, c=, b=, *, d=)", True),
        ("f(a, *, b=, d=)", True),
        ("f(a, b=, *, d)", True),
        ("f(a, b=, *, d=, e)", True),
        ("g(a, b=, *, d=)", True),
    ],
)
def test_what_counts_as_breaking(later, breaks):
    assert bool(broken("f(a, b=, *, d=)", later)) == breaks


def _ours_in(hint):
    if inspect.isclass(hint) and hint.__module__.startswith("trimfleet."):
        yield hint
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from _ours_in(inner)


def _handed_out(found):
    """The types of a data type's fields, and of what functions and methods return."""
    if inspect.isclass(found) and is_data(found):
        hints = typing.get_type_hints(found)
        return [hints[name] for name in members_of(found) if name in hints]
    calls = [getattr(found, n, None) for n in members_of(found)] if inspect.isclass(found) else []
    return [
        inspect.signature(each).return_annotation
        for each in (found, *calls)
        if inspect.isfunction(each)
    ]


def test_whatever_is_returned_can_be_imported_from_a_public_module():
    public = [found for name, found in public_objects().items() if ".compiler." not in name]
    returned = {kind for found in public for kind in _ours_in(_handed_out(found))}
    assert len(returned) > 50
    assert returned - set(public) == set()
