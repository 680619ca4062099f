"""The scheduler's read-only HTTP server: the live page, each job's report, and the metrics."""

import asyncio
import logging
import socket

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from trimfleet.core.errors import BadInputError, NotFoundError, TrimfleetError
from trimfleet.daemons.metrics import CONTENT_TYPE, daemon_registry
from trimfleet.daemons.web import FOREIGN_HOST, answers_to
from trimfleet.scheduler.data.paging import offset_of
from trimfleet.scheduler.pages import report_of
from trimfleet.scheduler.pages.live import Sources
from trimfleet.scheduler.pages.metrics import Snapshot
from trimfleet.scheduler.pages.rendering import POLICY, render
from trimfleet.scheduler.pages.tally import tally

_JOBS_A_PAGE, _REFRESH_S = 50, 5
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

log = structlog.get_logger()


def _html(page: bytes) -> web.Response:
    return web.Response(body=page, content_type="text/html", charset="utf-8")


class Server:
    def __init__(self, listener: socket.socket, sources: Sources) -> None:
        self._listener, self._sources, self._store = listener, sources, sources.store
        self._registry = daemon_registry(sources.state, sources.credentials)
        # One report at a time, so that visitors cannot take the threads that jobs need.
        self._reporting = asyncio.Lock()

    async def _snapshot(self) -> Snapshot:
        totals, sources = await tally(self._store, self._sources.fleet.currency), self._sources
        return Snapshot(
            totals,
            sources.fleet.statuses(),
            sources.jobs.places(),
            sources.autoscaler.statuses(),
        )

    async def _front(self, request: web.Request) -> web.Response:
        after = offset_of(request.query.get("after", ""))
        jobs, older = await self._store.page(_JOBS_A_PAGE, after)
        jobs = list(map(self._sources.jobs.shown, jobs))
        values = {"fleet": await self._snapshot(), "jobs": jobs, "after": after, "older": older}
        return _html(await asyncio.to_thread(render, "live", refresh_s=_REFRESH_S, **values))

    async def _report(self, request: web.Request) -> web.Response:
        async with self._reporting:
            job = self._sources.jobs.shown(await self._store.job(request.match_info["job"]))
            return _html(await report_of(job, self._store, self._sources.fleet.blobs, live=True))

    async def _metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(await self._snapshot()) + generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def serve(self) -> None:
        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not answers_to(self._listener, request.headers.get("Host", "")):
                return web.Response(status=403, text=FOREIGN_HOST)
            try:
                response = await handler(request)
            except TrimfleetError as error:
                status = {NotFoundError: 404, BadInputError: 400}.get(type(error), 503)
                response = web.Response(status=status, text=f"{error}\n")
            except web.HTTPException:
                raise
            except Exception:
                log.exception("a page failed", path=request.path)
                response = web.Response(status=500, text="The scheduler's log has the cause.\n")
            response.headers.update(_HEADERS)
            return response

        app = web.Application(middlewares=[guarded])
        pages = {"/": self._front, "/jobs/{job}": self._report, "/metrics": self._metrics}
        app.add_routes(web.get(path, page) for path, page in pages.items())
        # aiohttp would log a traceback for each malformed request.
        quiet = logging.Logger("http", logging.CRITICAL)
        runner = web.AppRunner(app, access_log=None, logger=quiet, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()
