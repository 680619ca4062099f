"""The sketches that a job goes without: those that its owner excludes, and those that raise."""

from collections.abc import Collection

from msgspec.structs import replace

from trimfleet.core.errors import BadInputError
from trimfleet.core.model import Analysis
from trimfleet.core.space import PLAIN, sketch_failures
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.journal import Journal

# An agent lists the versions of these beside those of the sketches that a job can choose from.
_ALWAYS_USED = {PLAIN, "lowering"}
_MAX_FAILURES_SAID = 8


def require_known(fleet: Fleet, names: Collection[str]) -> None:
    """Plug-ins add sketches, so only the agents know the names. With none connected, any passes."""
    listed = (link.description.versions.sketches for link in fleet.links.values())
    known = sorted(set[str]().union(*listed) - _ALWAYS_USED)
    for name in names:
        if known and name not in known:
            raise BadInputError(
                f"there is no sketch {name!r} to exclude. The sketches are {', '.join(known)}."
            )


def without(analysis: Analysis, names: Collection[str]) -> Analysis:
    """A search takes no start or trial from outside its space, so this excludes them all."""
    tasks = (replace(task, space=task.space.without(names)) for task in analysis.tasks)
    return replace(analysis, tasks=tuple(tasks))


async def note_failures(journal: Journal, analysis: Analysis) -> None:
    """Tells the owner before any trial is spent. The result has the full list."""
    for failure in sketch_failures(analysis.tasks)[:_MAX_FAILURES_SAID]:
        await journal.note("sketch_failed", f"the sketch {failure}")
