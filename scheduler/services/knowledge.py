"""The gRPC service for records and filters."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from trimfleet.core.errors import BadInputError, LimitError, NotFoundError
from trimfleet.core.knowledge import FilterMode, Imported
from trimfleet.core.system.blobs import Blobs
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import knowledge_pb2 as pb
from trimfleet.proto.v1 import knowledge_pb2_grpc
from trimfleet.scheduler.data import records
from trimfleet.scheduler.data.teams import TeamFilter
from trimfleet.scheduler.filter_training.learner import Learner
from trimfleet.scheduler.store import Store
from trimfleet.transport.credentials import Guard

_LINES_AT_ONCE, _MOST_PROBLEMS, _CHUNK_BYTES, _LARGEST_FILTER = 1000, 20, 2**20, 2**21


class _FilterChoice(msgspec.Struct):
    """The fields of a request that say which filter it means."""

    published: bool = False
    version: int | None = None

    @property
    def mode(self) -> FilterMode:
        return FilterMode.PUBLISHED if self.published else FilterMode.ON


class KnowledgeService(knowledge_pb2_grpc.KnowledgeServiceServicer):
    def __init__(self, store: Store, learner: Learner, blobs: Blobs, guard: Guard) -> None:
        self._store, self._learner, self._blobs = store, learner, blobs
        self._caller = guard.caller

    def _exportable(self, context: Any) -> TeamFilter:
        return self._store.teams.exportable_by(self._caller(context))

    async def ExportRecords(
        self, request: pb.ExportRecordsRequest, context: Any
    ) -> AsyncIterator[pb.ExportRecordsResponse]:
        known = await self._store.trials.device_classes()
        if request.device_class not in ("", *known):
            raise NotFoundError(
                f"there are no trials of device class {request.device_class!r}. The store has: "
                f"{', '.join(known) or 'none'}."
            )
        async for page in self._store.trials.all(self._exportable(context)):
            lines = records.to_lines(
                r for r in page if request.device_class in ("", r.subject.device_class)
            )
            for at in range(0, len(lines), _CHUNK_BYTES):
                yield pb.ExportRecordsResponse(chunk=lines[at : at + _CHUNK_BYTES])

    async def ImportRecords(
        self, request: pb.ImportRecordsRequest, context: Any
    ) -> pb.ImportRecordsResponse:
        added = sound = damaged = 0
        problems: list[str] = []
        path = await asyncio.to_thread(self._blobs.existing, request.blob)
        with path.open("rb") as file:
            lines = records.from_lines(file)
            while found := await asyncio.to_thread(list, itertools.islice(lines, _LINES_AT_ONCE)):
                good = [each for each in found if isinstance(each, records.Record)]
                added += await self._store.trials.add(good)
                sound, damaged = sound + len(good), damaged + len(found) - len(good)
                problems = [*problems, *(p for p in found if isinstance(p, str))][:_MOST_PROBLEMS]
        if damaged and not sound:
            raise BadInputError(
                f"the file holds no record ({problems[0]}). Give UTF-8 JSON lines, as "
                "`trimfleet records export` writes them."
            )
        imported = Imported(added, sound - added, damaged, tuple(problems))
        return message(pb.ImportRecordsResponse, imported=imported)

    async def PruneRecords(
        self, request: pb.PruneRecordsRequest, context: Any
    ) -> pb.PruneRecordsResponse:
        age_s = request.older_than_s if request.HasField("older_than_s") else None
        if age_s is None and not request.agent:
            raise BadInputError("say what to prune, with --older-than or --agent")
        if age_s is not None and not age_s >= 0:
            raise BadInputError("older_than_s must be a number of seconds, 0 or more")
        trials = await self._store.trials.prune(age_s, request.agent, dry_run=request.dry_run)
        return pb.PruneRecordsResponse(trials=trials)

    async def ListFilters(
        self, request: pb.ListFiltersRequest, context: Any
    ) -> pb.ListFiltersResponse:
        return message(pb.ListFiltersResponse, versions=await self._learner.versions())

    async def TrainFilter(
        self, request: pb.TrainFilterRequest, context: Any
    ) -> pb.TrainFilterResponse:
        version = await self._learner.train(parse(request, _FilterChoice).mode, fresh=request.fresh)
        return message(pb.TrainFilterResponse, version=version)

    async def EvaluateFilter(
        self, request: pb.EvaluateFilterRequest, context: Any
    ) -> pb.EvaluateFilterResponse:
        which = parse(request, _FilterChoice)
        quality = await self._learner.evaluate(which.mode, which.version, self._exportable(context))
        return message(pb.EvaluateFilterResponse, quality=quality)

    async def ExportFilter(
        self, request: pb.ExportFilterRequest, context: Any
    ) -> pb.ExportFilterResponse:
        which = parse(request, _FilterChoice)
        version, weights = await self._learner.weights(which.mode, which.version)
        return pb.ExportFilterResponse(version=version, weights=weights)

    async def ImportFilter(
        self, request: pb.ImportFilterRequest, context: Any
    ) -> pb.ImportFilterResponse:
        path = await asyncio.to_thread(self._blobs.existing, request.blob)
        if path.stat().st_size > _LARGEST_FILTER:
            raise LimitError(
                "this is not a filter (it is over 2 MiB). Give a file that "
                "`trimfleet filter export` wrote."
            )
        return message(
            pb.ImportFilterResponse, version=await self._learner.adopt(path.read_bytes())
        )
