"""The client's calls for records and filters."""

from pathlib import Path
from typing import Any

from trimfleet.client.api.connection import SchedulerConnection
from trimfleet.client.files import File, require_regular, writing
from trimfleet.core.knowledge import FilterQuality, FilterVersion, Imported
from trimfleet.proto.convert import parse
from trimfleet.proto.v1 import knowledge_pb2 as pb
from trimfleet.proto.v1 import knowledge_pb2_grpc


class KnowledgeCalls(SchedulerConnection):
    """The part of `Client` for records and filters."""

    def _ask(self, method: str, request: object) -> Any:
        """These take as long as the store is large, so they have no deadline."""
        return self._patiently(lambda: getattr(self._knowledge, method)(request))

    @property
    def _knowledge(self) -> Any:
        return knowledge_pb2_grpc.KnowledgeServiceStub(self._channel)

    def _sent(self, file: File) -> str:
        require_regular(file)
        return self._upload(Path(file))

    def export_records(self, file: File, *, device_class: str = "") -> int:
        """Returns how many were written."""

        def fetch() -> int:
            lines, request = 0, pb.ExportRecordsRequest(device_class=device_class)
            with writing(file) as out:
                for part in self._knowledge.ExportRecords(request):
                    out.write(part.chunk)
                    lines += part.chunk.count(b"\n")
            return lines

        return self._patiently(fetch)

    def import_records(self, file: File) -> Imported:
        request = pb.ImportRecordsRequest(blob=self._sent(file))
        return parse(self._ask("ImportRecords", request).imported, Imported)

    def prune_records(
        self, *, older_than_s: float | None = None, agent: str = "", dry_run: bool = False
    ) -> int:
        """Deletes the trials that meet every condition given, and returns their number."""
        request = pb.PruneRecordsRequest(older_than_s=older_than_s, agent=agent, dry_run=dry_run)
        return int(self._ask("PruneRecords", request).trials)

    def filters(self) -> list[FilterVersion]:
        """Newest first."""
        versions = self._ask("ListFilters", pb.ListFiltersRequest()).versions
        return [parse(version, FilterVersion) for version in versions]

    def train_filter(self, *, published: bool = False, fresh: bool = False) -> FilterVersion:
        request = pb.TrainFilterRequest(published=published, fresh=fresh)
        return parse(self._ask("TrainFilter", request).version, FilterVersion)

    def evaluate_filter(
        self, *, published: bool = False, version: int | None = None
    ) -> FilterQuality:
        request = pb.EvaluateFilterRequest(published=published, version=version)
        return parse(self._ask("EvaluateFilter", request).quality, FilterQuality)

    def export_filter(
        self, file: File, *, published: bool = False, version: int | None = None
    ) -> int:
        """By default the version in use. Returns its number."""
        found = self._ask(
            "ExportFilter", pb.ExportFilterRequest(published=published, version=version)
        )
        with writing(file) as out:
            out.write(found.weights)
        return int(found.version)

    def import_filter(self, file: File) -> FilterVersion:
        request = pb.ImportFilterRequest(blob=self._sent(file))
        return parse(self._ask("ImportFilter", request).version, FilterVersion)
