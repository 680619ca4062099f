"""The scheduler's read-only HTTP server: the live page, each job's report, and the metrics."""

import asyncio
import functools
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from trimfleet.core.audit import Action
from trimfleet.core.errors import BadInputError, DeniedError, NotFoundError, TrimfleetError
from trimfleet.core.job import Job
from trimfleet.daemons.metrics import CONTENT_TYPE, daemon_registry
from trimfleet.scheduler.data.paging import offset_of
from trimfleet.scheduler.data.teams import Visible, audit_entry
from trimfleet.scheduler.pages import report_of
from trimfleet.scheduler.pages.live import Sources
from trimfleet.scheduler.pages.metrics import Snapshot
from trimfleet.scheduler.pages.rendering import POLICY, render
from trimfleet.scheduler.pages.tally import tally
from trimfleet.scheduler.pages.visits import Door, Rule, Visit
from trimfleet.transport.identity import Identity

_JOBS_A_PAGE, _REFRESH_S, _HOUR_S = 50, 5, 3600
_STATUSES = {BadInputError: 400, DeniedError: 403, NotFoundError: 404}
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

log = structlog.get_logger()


class _Route(NamedTuple):
    """A page, with the rule for who may read it."""

    rule: Rule
    page: Callable[[Visit], Awaitable[web.Response]]


def _html(page: bytes) -> web.Response:
    return web.Response(body=page, content_type="text/html", charset="utf-8")


class Server:
    """Serves the pages of `_routes`, each under its rule."""

    def __init__(self, listener: socket.socket, sources: Sources) -> None:
        self._listener, self._sources, self._store = listener, sources, sources.store
        self._config, self._door = sources.config, Door(listener, sources)
        self._registry = daemon_registry(sources.state, sources.credentials)
        # One report at a time, so that visitors cannot take the threads that jobs need.
        self._reporting = asyncio.Lock()
        self._hour, self._readings = 0, set[tuple[str, str, str]]()
        self._routes = {
            "/": _Route(Rule.OWN_TEAM, self._front),
            "/jobs/{job}": _Route(Rule.ONE_JOB, self._report),
            "/metrics": _Route(Rule.WHOLE_SITE, self._metrics),
        }

    async def _snapshot(self, teams: Visible) -> Snapshot:
        sources = self._sources
        return Snapshot(
            await tally(self._store, sources.fleet.currency, teams),
            sources.fleet.statuses(),
            sources.jobs.places(teams),
            sources.autoscaler.statuses(),
        )

    async def _front(self, visit: Visit) -> web.Response:
        after = offset_of(visit.request.query.get("after", ""))
        jobs, older = await self._store.page(_JOBS_A_PAGE, after, teams=visit.teams)
        page = await asyncio.to_thread(
            render,
            "live",
            refresh_s=_REFRESH_S,
            fleet=await self._snapshot(visit.teams),
            jobs=list(map(self._sources.jobs.shown, jobs)),
            after=after,
            older=older,
            visitor=visit.caller if self._config.page_has_login() else None,
            use_teams=self._config.use_teams,
            sees_all=visit.teams is None,
        )
        return _html(page)

    async def _record_reading(self, caller: Identity, job: Job) -> None:
        """Raises if it cannot be recorded, so that no report leaves without its entry.

        A running job's page refreshes itself, so a reader gets one entry for a job in each hour.
        """
        if (hour := int(time.time() // _HOUR_S)) != self._hour:
            self._hour, self._readings = hour, set()
        if (reading := (caller.team, caller.name, job.id)) in self._readings:
            return
        detail = "report, on the live page"
        if not self._config.page_has_login():
            detail += ", which has no login"
        entry = audit_entry(caller, Action.DOWNLOAD, job.id, job.team_or_own, detail=detail)
        await self._store.audit.add(entry)
        self._readings.add(reading)

    async def _report(self, visit: Visit) -> web.Response:
        assert visit.job
        job = self._sources.jobs.shown(visit.job)
        async with self._reporting:
            page = await report_of(job, self._store, self._sources.fleet.blobs, live=True)
        await self._record_reading(visit.caller, job)
        return _html(page)

    async def _metrics(self, visit: Visit) -> web.Response:
        body = generate_latest(await self._snapshot(visit.teams)) + generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def _answer(self, route: _Route, request: web.Request) -> web.Response:
        return await route.page(await self._door.admit(request, route.rule))

    async def _known_page(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPNotFound:
            self._door.caller(request)  # Refuses whoever may read no page at all.
            paths = ", ".join(each.canonical for each in request.app.router.resources())
            raise NotFoundError(f"there is no such page. These exist: {paths}") from None

    async def serve(self) -> None:
        @web.middleware
        async def answering(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                response = await self._known_page(request, handler)
            except TrimfleetError as error:
                response = web.Response(status=_STATUSES.get(type(error), 503), text=f"{error}\n")
            except web.HTTPException:
                raise
            except Exception:
                log.exception("a page failed", path=request.path)
                response = web.Response(status=500, text="The scheduler's log has the cause.\n")
            response.headers.update(_HEADERS)
            return response

        app = web.Application(middlewares=[answering])
        for path, route in self._routes.items():
            app.router.add_get(path, functools.partial(self._answer, route))
        credentials = self._sources.credentials
        tls = credentials.for_https() if credentials and self._config.page_has_login() else None
        # aiohttp would log a traceback for each malformed request.
        quiet = logging.Logger("http", logging.CRITICAL)
        runner = web.AppRunner(app, access_log=None, logger=quiet, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener, ssl_context=tls).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()
