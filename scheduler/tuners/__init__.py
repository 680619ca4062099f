"""Tuners by name: ours, and those of other packages, through the entry points of GROUP."""

from importlib.metadata import EntryPoint, entry_points

from trimfleet.core.errors import BadInputError
from trimfleet.scheduler.tuners.base import Tuner

__all__ = ["GROUP", "Tuner", "tuner_named", "tuner_names"]

GROUP = "trimfleet.tuners"
_BUILT_IN = {
    "auto": "descent:Descent",
    "random": "blind:RandomSearch",
    "grid": "blind:GridSearch",
    "genetic": "genetic:Genetic",
    "annealing": "annealing:Annealing",
}


def tuner_names() -> list[str]:
    return [*_BUILT_IN, *sorted(entry_points(group=GROUP).names - _BUILT_IN.keys())]


def tuner_named(name: str) -> type[Tuner]:
    """The tuner's class. It is imported only now, since some tuners bring large libraries."""
    if name in _BUILT_IN:
        entry = EntryPoint(name, f"{__name__}.{_BUILT_IN[name]}", GROUP)
    elif name in tuner_names():
        entry = entry_points(group=GROUP)[name]
    else:
        raise BadInputError(f"there is no tuner {name!r}. Give one of {', '.join(tuner_names())}.")
    try:
        kind = entry.load()
    except Exception as error:
        raise BadInputError(
            f"the scheduler cannot load the tuner {name!r}: {error}. Reinstall it there."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Tuner)):
        raise BadInputError(f"{entry.value} is not a subclass of {__name__}.Tuner")
    return kind
