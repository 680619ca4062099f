"""Which teams share their trials, in a file beside the store, for commands that have no config."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from trimfleet.core.system.files import atomic_write
from trimfleet.scheduler.data.teams import NO_TEAMS, Team, Teams

_NAME = "sharing.json"


def write_sharing(folder: Path, teams: Sequence[Team]) -> None:
    if all(team.share_trials for team in teams):
        (folder / _NAME).unlink(missing_ok=True)
        return
    with atomic_write(folder / _NAME, durable=True) as file:
        file.write(msgspec.json.encode({team.name: team.share_trials for team in teams}))


def read_sharing(folder: Path) -> Teams:
    if not (folder / _NAME).exists():
        return NO_TEAMS
    shares = msgspec.json.decode((folder / _NAME).read_bytes(), type=dict[str, bool])
    return Teams([Team(name, share_trials=each) for name, each in shares.items()], in_use=True)
