"""Summaries of the jobs, their labels, tags and blobs, the teams' totals, and the audit log."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op
from msgspec import Struct, field

revision = "4"
down_revision = "3"

_JOBS_AT_ONCE, _DAY_S = 2000, 86_400
_SPENT = ("device_s", "measured_j", "estimated_j", "money")


# These classes are the parts of a job's body that are read here, as revision 3 stored them.
class _Source(Struct):
    blob: str
    weights: list[str] = []
    sample: str = ""
    calibration: str = ""


class _Search(Struct):
    tuner: str = "auto"


class _Files(Struct):
    files: dict[str, str] = {}


class _Served(Struct):
    variants: list[_Files]
    trace: str = ""


class _Spec(Struct):
    source: _Source | None = None
    search: _Search = field(default_factory=_Search)
    model: _Served | None = None
    models: list[_Served] = []


class _Energy(Struct):
    source: str
    joules: float


class _Cost(Struct):
    device_s: float = 0.0
    unmetered_s: float = 0.0
    energy: list[_Energy] = []
    money: float | None = None


class _Usage(Struct):
    wall_s: float = 0.0
    cpu_s: float = 0.0
    energy: list[_Energy] = []
    agents: _Cost = field(default_factory=_Cost)


class _Filtering(Struct):
    dropped: int = 0


class _Progress(Struct):
    outcomes: dict[str, int] = {}
    filtering: _Filtering = field(default_factory=_Filtering)


class _Selector(Struct):
    labels: dict[str, str] = {}


class _Result(Struct):
    evaluation: _Files


class _Job(Struct):
    name: str
    created_at: float = 0.0
    tune: _Spec | None = None
    throttle: _Spec | None = None
    colocate: _Spec | None = None
    selector: _Selector = field(default_factory=_Selector)
    progress: _Progress = field(default_factory=_Progress)
    usage: _Usage = field(default_factory=_Usage)
    result: _Result | None = None
    racing: bool = False
    analysis: str = ""
    team: str = ""
    tags: dict[str, str] = {}


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _key(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, primary_key=True, autoincrement=False) for name in names]


def _create_tables() -> dict[str, sa.Table]:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    tables = [
        op.create_table(
            "summaries",
            *_key(serial, "job_number"),
            *_required(sa.Text, "id", "team", "owner", "name", "title", "state", "inventory"),
            *_required(sa.Text, "currency"),
            *_required(sa.Boolean, "deleted"),
            *_required(sa.Integer, "day", "trials"),
            *_required(sa.Float, "created_at", "wall_s", "device_s", "cpu_s", "unmetered_s"),
            *(sa.Column(name, sa.Float) for name in ("ended_at", *_SPENT[1:])),
            *_required(sa.Float, *(f"settled_{name}" for name in _SPENT)),
        ),
        op.create_table(
            "job_pairs",
            *_key(serial, "job_number"),
            *_key(sa.Text, "kind", "name"),
            *_required(sa.Text, "value"),
            sqlite_with_rowid=False,
        ),
        op.create_table(
            "job_blobs",
            *_key(serial, "job_number"),
            *_key(sa.Text, "digest", "use"),
            sqlite_with_rowid=False,
        ),
        op.create_table(
            "charges",
            sa.Column("number", serial, primary_key=True),
            *_required(sa.Text, "team", "owner", "name", "currency"),
            *_required(sa.Float, "created_at", "wall_s", "device_s", "cpu_s", "unmetered_s"),
            *(sa.Column(name, sa.Float) for name in _SPENT[1:]),
        ),
        op.create_table(
            "spending",
            *_key(sa.Text, "team"),
            *_key(sa.Integer, "day"),
            *_key(sa.Text, "currency"),
            *_required(sa.Float, *_SPENT),
        ),
        op.create_table(
            "tallies", *_key(sa.Text, "team", "figure"), *_required(sa.Float, "amount")
        ),
        op.create_table(
            "audit",
            sa.Column("number", serial, primary_key=True),
            *_required(sa.Float, "at"),
            *_required(sa.Text, "user", "team", "action", "job", "job_team", "detail"),
        ),
    ]
    return {table.name: table for table in tables}


def _create_indexes() -> None:
    op.create_index("ix_summaries_id", "summaries", ["id"], unique=True)
    op.create_index("ix_summaries_state_team", "summaries", ["state", "team"])
    op.create_index("ix_summaries_owner_name", "summaries", ["owner", "name"])
    op.create_index("ix_summaries_ended_at", "summaries", ["ended_at"])
    op.create_index("ix_job_blobs_digest", "job_blobs", ["digest"])
    op.create_index("ix_audit_job", "audit", ["job"])


def _text(value: str) -> str:
    return value.replace("\0", "\N{SYMBOL FOR NULL}")


def _sources(spec: _Spec) -> list[str]:
    if source := spec.source:
        return [source.blob, *source.weights, source.sample, source.calibration]
    models = [spec.model] if spec.model else spec.models
    files = [digest for each in models for v in each.variants for digest in v.files.values()]
    return files + [each.trace for each in models]


def _uses(job: _Job) -> set[tuple[str, str]]:
    spec = job.tune or job.throttle or job.colocate or _Spec()
    uses = {(digest, "source") for digest in _sources(spec)} | {(job.analysis, "analysis")}
    if job.result:
        uses |= {(digest, "result") for digest in job.result.evaluation.files.values()}
    return {(digest, use) for digest, use in uses if digest}


def _joules(energy: list[_Energy], source: str) -> float | None:
    known = [entry.joules for entry in energy if entry.source == source]
    return sum(known) if known else None


def _summary(row: Any, job: _Job, digests: set[str]) -> dict[str, Any]:
    usage, last_at = job.usage, row.last_at or job.created_at + job.usage.wall_s
    spent = {
        "device_s": usage.agents.device_s,
        "measured_j": _joules(usage.energy, "measured"),
        "estimated_j": _joules(usage.energy, "estimated"),
        "money": usage.agents.money,
    }
    listed = hashlib.sha256(repr((tuple(sorted(digests)),)).encode()).hexdigest()[:32]
    title = f"{job.name} ({job.tune.search.tuner})" if job.racing and job.tune else job.name
    return {
        "job_number": row.number,
        "id": row.id,
        "team": job.team or f"user/{row.owner}",
        "owner": row.owner,
        "name": _text(job.name),
        "title": _text(title),
        "state": row.state,
        "inventory": f"{row.id}-{listed}",
        "deleted": False,
        "currency": "",  # Revision 3 had none, which stands for the site's.
        "day": int(last_at // _DAY_S),
        "trials": sum(job.progress.outcomes.values()),
        "created_at": job.created_at,
        "ended_at": None if row.state in ("running", "paused") else last_at,
        "wall_s": usage.wall_s,
        "cpu_s": usage.cpu_s,
        "unmetered_s": usage.agents.unmetered_s,
        **spent,
        **{f"settled_{name}": amount or 0.0 for name, amount in spent.items()},
    }


def _figures(state: str, job: _Job) -> Iterator[tuple[str, float]]:
    agents = job.usage.agents
    yield from ((f"jobs/{state}", 1), ("dropped", job.progress.filtering.dropped))
    yield from (("cpu_s", job.usage.cpu_s), ("device_s", agents.device_s))
    yield "unmetered_s", agents.unmetered_s
    yield from ((f"trials/{outcome}", count) for outcome, count in job.progress.outcomes.items())
    yield from ((f"joules/{entry.source}", entry.joules) for entry in agents.energy)
    if agents.money is not None:
        yield "money/", agents.money


def _pages(connection: sa.Connection) -> Iterator[list[tuple[Any, _Job]]]:
    """The jobs with their rows. A damaged one stays so, and gets no summary."""
    query = sa.text(
        "SELECT number, id, state, owner, body, (SELECT at FROM events WHERE job_id = jobs.id "
        "ORDER BY events.number DESC LIMIT 1) AS last_at "
        "FROM jobs WHERE number > :after ORDER BY number LIMIT :size"
    )
    after, decoder = 0, msgspec.json.Decoder(_Job)
    while rows := connection.execute(query, {"after": after, "size": _JOBS_AT_ONCE}).all():
        page, after = [], rows[-1].number
        for row in rows:
            try:
                page.append((row, decoder.decode(row.body)))
            except msgspec.DecodeError:
                continue
        yield page


def upgrade() -> None:
    connection, tables = op.get_bind(), _create_tables()
    tallies = defaultdict[tuple[str, str], float](float)
    spending = defaultdict[tuple[str, int], dict[str, float]](lambda: dict.fromkeys(_SPENT, 0.0))

    def insert(table: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(tables[table].insert(), rows)

    for page in _pages(connection):
        summaries, pairs, blobs = [], list[dict[str, Any]](), list[dict[str, Any]]()
        for row, job in page:
            uses, its = _uses(job), {"job_number": row.number}
            summaries.append(summary := _summary(row, job, {digest for digest, _ in uses}))
            blobs += (its | {"digest": digest, "use": use} for digest, use in uses)
            for kind, each in (("label", job.selector.labels), ("tag", job.tags)):
                texts = {_text(name): _text(value) for name, value in each.items()}
                pairs += (its | {"kind": kind, "name": n, "value": v} for n, v in texts.items())
            # Revision 3 did not keep when a job spent what, so it all counts on its last day.
            for name in _SPENT:
                spending[summary["team"], summary["day"]][name] += summary[name] or 0.0
            if summary["ended_at"] is not None:
                for name, amount in _figures(row.state, job):
                    tallies[summary["team"], name] += amount
        insert("summaries", summaries)
        insert("job_pairs", pairs)
        insert("job_blobs", blobs)
    insert(
        "spending",
        [
            {"team": team, "day": day, "currency": ""} | spent
            for (team, day), spent in spending.items()
        ],
    )
    insert(
        "tallies", [{"team": t, "figure": name, "amount": v} for (t, name), v in tallies.items()]
    )
    _create_indexes()  # Quicker now than row by row.
