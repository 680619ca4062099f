"""Advice on serving in words, for events, the command line and reports alike."""

from collections.abc import Mapping, Sequence

from trimfleet.core.load import (
    BATCH,
    CPU_CLOCK,
    GPU_CLOCK,
    MEMORY_CLOCK,
    POWER_LIMIT,
    THREADS,
    Control,
)
from trimfleet.core.ranges import format_sizes
from trimfleet.core.serving import Share
from trimfleet.core.text.units import counted

CONTROLS = {
    GPU_CLOCK: ("GPU clock", " MHz"),
    MEMORY_CLOCK: ("memory clock", " MHz"),
    POWER_LIMIT: ("power limit", " W"),
    CPU_CLOCK: ("CPU clock", " MHz"),
    THREADS: ("threads", ""),
    BATCH: ("batch", ""),
}


def control_in_words(name: str) -> str:
    return CONTROLS.get(name, (name,))[0]


def setting_in_words(setting: Mapping[str, int], controls: Sequence[Control]) -> str:
    """A setting such as "threads 2, batch 4", without controls that have only one value."""
    names = [control.name for control in controls if len(control.values) > 1]
    parts = (f"{control_in_words(n)} {setting[n]}{CONTROLS.get(n, ('', ''))[1]}" for n in names)
    return ", ".join(parts) or "the default"


def sizes_in_words(sizes: Mapping[str, int]) -> str:
    """The sizes sorted by name, since the protocol's maps have no order."""
    return format_sizes(dict(sorted(sizes.items())))


def shares_in_words(shares: Sequence[Share]) -> str:
    if shares[0].engine:
        cores = counted(shares[0].threads, "core")
        return f"{' + '.join(shares[0].models)} in the server on {cores}"
    if len(shares) == 1:
        return " + ".join(shares[0].models) + (
            " in turns" if len(shares[0].models) > 1 else " alone"
        )
    return " beside ".join(
        f"{' + '.join(s.models)} on {counted(s.threads, 'thread')}" for s in shares
    )
