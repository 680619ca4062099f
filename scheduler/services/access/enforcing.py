"""Applies each RPC's rule around its handler."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from trimfleet.core.errors import DeniedError
from trimfleet.scheduler.services.access.auditing import AdmittedCall, Auditor
from trimfleet.scheduler.services.access.finding import JobFinder
from trimfleet.scheduler.services.access.rules import RULES, Rule, Scope
from trimfleet.scheduler.store import Store
from trimfleet.transport.credentials import Credentials, Guard

Handler = Callable[[Any, Any], Any]


def guard_by_rules(credentials: Credentials | None) -> Guard:
    """Admits the roles that each rule names, and nobody to an RPC that has no rule."""
    return Guard(credentials, (), {method: rule.roles for method, rule in RULES.items()})


class Enforcer:
    """Wraps a handler in its rule: the job is checked first, and the call is audited."""

    def __init__(self, store: Store, guard: Guard) -> None:
        self._caller, self._auditor = guard.caller, Auditor(store)
        self.finder = JobFinder(store, self._auditor)

    async def _admit(self, method: str, request: Any, context: Any) -> tuple[Rule, AdmittedCall]:
        if (rule := RULES.get(method)) is None:
            raise DeniedError(f"{method} has no access rule, so nobody may call it")
        caller, job = self._caller(context), None
        if rule.scope is Scope.JOB:
            job = await self.finder.with_id(request.id, caller, method)
        elif rule.scope is Scope.NAMED_JOB:
            job = await self.finder.with_id_or_name(request.job, caller, method)
            request.job = job.id
        return rule, AdmittedCall(caller, request, job)

    def _around_answer(self, method: str, handler: Handler) -> Handler:
        async def answer(request: Any, context: Any) -> Any:
            rule, call = await self._admit(method, request, context)
            if (audit := rule.audit) is None:
                return await handler(request, context)

            async def audited() -> Any:
                response = await handler(request, context)
                await self._auditor.record(audit, call, response)
                return response

            # Shielded: a caller that hangs up must not leave a change that the log lacks.
            return await asyncio.shield(audited())

        return answer

    def _around_stream(self, method: str, handler: Handler) -> Handler:
        async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
            rule, call = await self._admit(method, request, context)
            unwritten = rule.audit
            async with contextlib.aclosing(handler(request, context)) as responses:
                async for response in responses:
                    if unwritten:
                        await self._auditor.record(unwritten, call, response)
                        unwritten = None
                    yield response

        return stream

    def wrap(self, method: str, handler: Handler, streams: bool) -> Handler:
        return (self._around_stream if streams else self._around_answer)(method, handler)
