"""A site's teams: their settings, and whose jobs a caller may see. docs/teams.md has the rules."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from trimfleet.core.audit import Action, AuditEntry
from trimfleet.core.errors import BadInputError, DeniedError
from trimfleet.core.job import Job
from trimfleet.core.teams import own_team, team_or_own
from trimfleet.core.text.config import Bytes, Joules, Price, Seconds
from trimfleet.transport.identity import NAME_PATTERN, Identity, Role

OTHERS = "*"
"""As a name in the config: each team that has no settings of its own."""

Visible = frozenset[str] | None
"""The teams whose jobs someone may see. None is all of them."""

TeamFilter = Callable[[str], bool]
"""Whether a team's trials are wanted. That is their job's team; an imported trial's is ""."""

Period = Literal["day", "week", "month"]


class Team(Struct, frozen=True, forbid_unknown_fields=True):
    """One team's settings, as a `[[teams]]` table of the scheduler's config has them."""

    name: str
    """The team, as certificates name it. `"*"` is each team that has no table of its own."""
    weight: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    """Its share of contended devices. See docs/teams.md#fair-shares."""
    share_trials: bool = True
    """Whether it gives and takes trials. See docs/teams.md#shared-trials."""
    max_stored: Bytes | None = None
    """The most that its uploads and its jobs' files may take. See docs/teams.md#quotas."""
    max_running_jobs: Annotated[int, Meta(ge=0)] | None = None
    """The most jobs that it may have running."""
    max_device_time: Seconds | None = None
    """The device time that it may spend in a period."""
    max_energy: Joules | None = None
    """The energy that it may spend in a period."""
    max_money: Price | None = None
    """The money that it may spend in a period."""
    period: Period = "month"
    """`day`, `week` (from Monday) or `month`, in UTC."""


def require_distinct_names(teams: Sequence[Team]) -> None:
    """Refuses a name that no certificate can have, or that two tables give."""
    seen = set()
    for team in teams:
        if team.name != OTHERS and not re.fullmatch(f"({own_team('')})?{NAME_PATTERN}", team.name):
            raise BadInputError(
                f"{team.name!r} cannot be a team: use letters, digits and . _ @ -. The name "
                f'"{own_team("NAME")}" is a user without a team, and "{OTHERS}" every other team.'
            )
        if team.name in seen:
            raise BadInputError(f"more than one team is named {team.name!r}")
        seen.add(team.name)


def teams_of(caller: Identity) -> frozenset[str]:
    """A user also keeps the jobs that they submitted before they had a team."""
    return frozenset({team_or_own(caller.team, caller.name), own_team(caller.name)})


def audit_entry(
    caller: Identity, action: Action, job: str = "", job_team: str = "", *, detail: str = ""
) -> AuditEntry:
    """An admin acts for the site, so the admin's team does not see the entry."""
    team = "" if caller.role is Role.ADMIN else team_or_own(caller.team, caller.name)
    return AuditEntry(time.time(), caller.name, team, action.value, job, job_team, detail)


class Teams:
    """The site's teams. Unless they are `in_use`, everyone sees every job."""

    def __init__(self, configured: Sequence[Team], *, in_use: bool) -> None:
        self.in_use = in_use
        self._by_name = {team.name: team for team in configured}

    @property
    def configured(self) -> list[str]:
        """The names of the teams that have a table of their own."""
        return [name for name in self._by_name if name != OTHERS]

    def named(self, name: str) -> Team:
        usual = self._by_name.get(OTHERS, Team(OTHERS))
        return self._by_name.get(name) or replace(usual, name=name)

    def visible_to(self, caller: Identity) -> Visible:
        if not self.in_use or caller.role is Role.ADMIN:
            return None
        return teams_of(caller)

    def may_see(self, caller: Identity, job: Job) -> bool:
        visible = self.visible_to(caller)
        return visible is None or job.team_or_own in visible

    def is_owner(self, caller: Identity, job: Job) -> bool:
        """Whether the caller submitted the job, and not a namesake in another team."""
        is_in_their_team = not self.in_use or job.team_or_own in teams_of(caller)
        return job.owner == caller.name and is_in_their_team

    def may_change(self, caller: Identity, job: Job) -> bool:
        return caller.role is Role.ADMIN or self.is_owner(caller, job)

    def require_may_change(self, caller: Identity, job: Job) -> None:
        if not self.may_change(caller, job):
            raise DeniedError(f"job {job.id} belongs to {job.owner}. Ask them, or an admin.")

    def shares_trials(self, team: str) -> bool:
        """Imported trials, whose team is "", are always shared."""
        return not (self.in_use and team) or self.named(team).share_trials

    def pooled_with(self, team: str) -> TeamFilter:
        """Whose trials a team's jobs use. One that shares none also gets none."""
        return self.shares_trials if self.shares_trials(team) else lambda other: other == team

    def exportable_by(self, caller: Identity) -> TeamFilter:
        """An admin gets no unshared trials but their own team's: an import would share them."""
        own = teams_of(caller)
        if self.visible_to(caller) is None:
            return lambda team: team in own or self.shares_trials(team)
        return lambda team: team in own


NO_TEAMS = Teams((), in_use=False)
