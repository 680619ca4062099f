"""Who asks for a page, and the rules for what they may read. docs/monitoring.md explains them."""

import socket
from dataclasses import dataclass
from enum import Enum, auto

from aiohttp import web

from trimfleet.core.errors import DeniedError
from trimfleet.core.job import Job
from trimfleet.core.teams import team_or_own
from trimfleet.daemons.web import FOREIGN_HOST, answers_to
from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.pages.live import Sources
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import LOCAL, Identity, Role


class Rule(Enum):
    """What a page shows, which decides who may read it."""

    OWN_TEAM = auto()
    """Any user may. The page lists only the jobs of `Visit.teams`."""
    ONE_JOB = auto()
    """Whoever may see the job that the path names. To others, there is no such job."""
    WHOLE_SITE = auto()
    """Whoever sees every job, and the users of `metrics_teams`."""


@dataclass(frozen=True)
class Visit:
    """A request that its page's rule has admitted. Under `Rule.ONE_JOB`, it has that job."""

    request: web.Request
    caller: Identity
    teams: Visible
    job: Job | None = None


class Door:
    """Finds out who asks, and applies a page's rule."""

    def __init__(self, listener: socket.socket, sources: Sources) -> None:
        self._listener, self._sources, self._config = listener, sources, sources.config
        self._teams = sources.config.site_teams()
        self._guard = Guard(sources.credentials, [Role.USER, Role.ADMIN])

    def caller(self, request: web.Request) -> Identity:
        """Checked for each request, so that expiry and the deny list reach open connections."""
        if not self._config.page_has_login():
            if not answers_to(self._listener, request.headers.get("Host", "")):
                raise DeniedError(FOREIGN_HOST.strip())
            return LOCAL
        if (connection := request.get_extra_info("ssl_object")) is None:
            raise DeniedError("the connection has closed")
        return self._guard.admit_https(connection)

    async def admit(self, request: web.Request, rule: Rule) -> Visit:
        caller = self.caller(request)
        teams = self._teams.visible_to(caller)
        match rule:
            case Rule.OWN_TEAM:
                return Visit(request, caller, teams)
            case Rule.ONE_JOB:
                job = await self._sources.find_job(request.match_info["job"], caller, "live page")
                return Visit(request, caller, teams, job)
            case Rule.WHOLE_SITE:
                team = team_or_own(caller.team, caller.name)
                if teams is not None and team not in self._config.metrics_teams:
                    raise DeniedError(
                        f"{request.path} adds up every team's work, so it is for admins. To let "
                        f'your team read it, an admin adds "{team}" to `metrics_teams`.'
                    )
                return Visit(request, caller, None)
