"""Calls every RPC that the scheduler declares, as the user of a team and as those of others.

A new RPC fails here until it has a rule in `RULES` and requests in `requests_about`.
"""

import asyncio
import hashlib
from dataclasses import dataclass

import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from support import teams
from support.processes import eventually
from trimfleet.client import Budget
from trimfleet.core import errors
from trimfleet.core.job import Submission
from trimfleet.core.manifest import RUNNABLE, WEIGHTS
from trimfleet.core.model import Analysis, Source
from trimfleet.core.serving import ColocateSpec, ServedModel, ThrottleSpec, Variant
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.proto.convert import message
from trimfleet.proto.status import translated
from trimfleet.scheduler.services.access.enforcing import Enforcer, guard_by_rules
from trimfleet.scheduler.services.access.rules import RULES, Scope
from trimfleet.scheduler.store import Store
from trimfleet.transport.identity import Role

# gRPC's own. They say whether the scheduler serves, and which RPCs it has.
STANDARD = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
NAME = "secret-model"


@dataclass
class Known:
    """What someone may have overheard of a team's work: ids, and digests."""

    done: str
    running: str
    source: str
    analysis: str
    files: dict[str, str]
    content: bytes = b"not the model"

    @property
    def words(self):
        files = [self.files[name] for name in RUNNABLE]
        return [self.done, self.running, self.source, self.analysis, *files]


def made_up():
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    files = {name: digest(name) for name in RUNNABLE}
    return Known("d" * 12, "e" * 12, digest("source"), digest("analysis"), files)


def requests_about(known, own_blob):
    """Each RPC's requests, as fields. Those that change the running job come last."""
    done, running, named = {"id": known.done}, {"id": known.running}, {"job": known.done}
    digests = [{"digest": d} for d in (known.source, known.analysis, known.files[WEIGHTS])]
    sources = [
        Source(known.source),
        Source(own_blob, weights=(known.files[WEIGHTS],)),
        Source(own_blob, sample=known.source),
    ]
    tunings = [TuneSpec(source, Budget(trials=0)) for source in sources]
    served = ServedModel("m", (Variant(known.files),), slo_ms=10, rate=1)
    specs = [{"tune": tune} for tune in tunings]
    specs += [{"throttle": ThrottleSpec(served)}, {"colocate": ColocateSpec((served,))}]
    return {
        "HasBlob": digests,
        "GetBlob": digests,
        "PutBlob": [{"digest": known.source, "chunk": known.content}],
        "GetJob": [done, running],
        "WatchJob": [done],
        "DownloadResult": [done],
        "ListJobs": [{}, {"team": "vision"}, {"owner": "ann"}, {"page_token": "1000"}],
        "ListRanking": [{}],
        "MeasureModel": [{"files": known.files}],
        "ListUsage": [{"by": by} for by in ("owner", "model", "team")],
        "ListAudit": [{"job": known.done}, {"team": "vision"}, {"action": "submit"}],
        "ExportTrials": [named, {"job": NAME}],
        "ExplainTask": [named | {"task": "x"}],
        "RepeatTrial": [named | {"number": 1}],
        "RetimeModel": [named],
        "ExportReport": [named, {"job": NAME}],
        "ExportRecords": [{}],
        "EvaluateFilter": [{}],
        "ListFilters": [{}],
        "ExportFilter": [{}],
        "ListAgents": [{}],
        "ListPools": [{}],
        "ListQuotas": [{}],
        "AnalyzeModel": [{"source": source} for source in sources],
        "PlanJobs": [
            {"submission": Submission("", "m", tune), "analyses": [Analysis((), 0)]}
            for tune in tunings
        ],
        "SubmitJob": [{"request_id": str(n), "name": "m"} | spec for n, spec in enumerate(specs)],
        # For admins. These change nothing, or are bad input.
        "DrainAgent": [{"agent": "a", "undo": True}],
        "RegisterAgent": [{"address": ""}],
        "ImportRecords": [{"blob": known.source}],
        "PruneRecords": [{"agent": "a", "dry_run": True}],
        "TrainFilter": [{"published": True}],
        "ImportFilter": [{"blob": known.source}],
        "ResumeJob": [running],
        "PauseJob": [running],
        "CancelJob": [running],
        "DeleteJob": [running, done],
    }


def declared_methods(client):
    database = ProtoReflectionDescriptorDatabase(client._channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = map(pool.FindServiceByName, set(database.get_services()) - STANDARD)
    methods = [method for service in services for method in service.methods]
    assert len({method.name for method in methods}) == len(methods), "rules go by bare names"
    return {method.name: method for method in methods}


def outcome(client, method, fields):
    """The responses as text, or the error."""
    asked, answered = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    sides = (method.client_streaming, method.server_streaming)
    kind = "_".join("stream" if streaming else "unary" for streaming in sides)
    path = f"/{method.containing_service.full_name}/{method.name}"
    call = getattr(client._channel, kind)(path, asked.SerializeToString, answered.FromString)
    request = message(asked, **fields)
    try:
        with translated("the scheduler"):
            answer = call(iter([request]) if method.client_streaming else request, timeout=30)
            return "".join(map(str, answer if method.server_streaming else [answer]))
    except errors.TrimfleetError as error:
        return error


def told(found, known):
    """An outcome in words, without what its request had said."""
    text = f"{type(found).__name__}: {found}"
    if isinstance(found, Exception):
        for number, word in enumerate(known.words):
            text = text.replace(word, f"<{number}>")
    return text


def test_no_rpc_shows_another_teams_job(site):
    agent = teams.start(site)
    ann = teams.client_of(site, "ann", "vision")
    # A namesake, or Ann after a move; and a user without a team.
    strangers = [teams.client_of(site, "ann", "speech"), teams.client_of(site, "bob")]
    methods, own_model = declared_methods(ann), site.model()
    (own_blob,) = {client._upload(own_model) for client in (ann, *strangers)}
    assert set(methods) == set(RULES)
    assert set(methods) == set(requests_about(made_up(), own_blob))

    def tried(client, known):
        return {
            (name, number): told(outcome(client, methods[name], fields), known)
            for name, requests in requests_about(known, own_blob).items()
            for number, fields in enumerate(requests)
        }

    on_empty_site = [tried(client, made_up()) for client in strangers]
    model = site.model()
    done = teams.tuned(ann, model, name=NAME)
    agent.held = site.model()
    (running,) = ann.submit(agent.held, name="secret-other")
    eventually(lambda: ann.ranking() and site.status("a").devices[0].queued)
    files = {name: done.result.evaluation.files[name] for name in RUNNABLE}
    known = Known(done.id, running.id, done.tune.source.blob, done.analysis, files)
    secrets = [word[:12] for word in known.words] + [done.group, running.group, "secret-"]

    # A stranger is told exactly what they were told before the team did anything.
    for client, before in zip(strangers, on_empty_site, strict=True):
        for (name, number), text in tried(client, known).items():
            if RULES[name].scope is Scope.SITE:
                assert not [secret for secret in secrets if secret in text], name
            else:
                assert text == before[name, number], (name, number)
            if Role.USER not in RULES[name].roles:
                assert "lacks it" in text, name
    assert ann.get(running.id).state == "running"

    # The same requests do work for those whom they are for.
    known.content = model.read_bytes()
    for name, requests in requests_about(known, own_blob).items():
        for number, fields in enumerate(requests):
            if Role.USER not in RULES[name].roles:
                if name != "TrainFilter":  # It would take seconds.
                    found = outcome(site.client, methods[name], fields)
                    assert not isinstance(found, errors.DeniedError), name
                continue
            assert isinstance(found := outcome(ann, methods[name], fields), str), (name, found)
            if RULES[name].scope is not Scope.SITE:
                assert told(found, known) != on_empty_site[0][name, number], (name, number)


def test_an_rpc_without_a_rule_is_refused_even_without_tls(tmp_path):
    async def handler(request, context):
        return "data"

    store = Store(tmp_path / "store.db")
    wrap = Enforcer(store, guard_by_rules(None)).wrap
    assert asyncio.run(wrap("ListAgents", handler, False)(None, None)) == "data"
    with pytest.raises(errors.DeniedError, match="NewCall has no access rule"):
        asyncio.run(wrap("NewCall", handler, False)(None, None))
    store.close()
