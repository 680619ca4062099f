"""From the job flags to submitted jobs."""

import argparse
import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimfleet.cli.progress import say
from trimfleet.client import Client, Entry, sizes
from trimfleet.client.embedded import EmbeddedFleet, embedded_fleet
from trimfleet.client.model_file import ModelFile
from trimfleet.client.prepared import Prepared, open_model, prepare
from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Budget, Job, Search, StopRule, Strategy, TuneSpec
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.model import Options, Source, SpaceKind
from trimfleet.core.trial import Limits


def _budget(args: argparse.Namespace) -> Budget:
    goal_ms = args.goal and args.goal * 1e3
    return Budget(args.time, args.trials, goal_ms, args.energy, args.money, args.inferences)


def _search(args: argparse.Namespace) -> Search:
    return Search(
        tuner=",".join(args.tuner or ["auto"]),
        filter=FilterMode(args.filter),
        retune=args.retune,
        strategy=Strategy(args.strategy),
        stop=StopRule(args.stop),
        patience=args.patience or 0,
        plateau=args.plateau or 0,
    )


def _samples(path: Path | None, files: Sequence[ModelFile]) -> Sequence[dict[str, Any] | None]:
    """Of several models, each takes the arrays that are named like its inputs."""
    if path is None:
        return [None] * len(files)
    from trimfleet.client import sample

    arrays = sample.read(path)
    if len(files) == 1 or sample.is_positional(arrays):
        return [arrays] * len(files)
    names = [[each.name for each in file.inputs] for file in files]
    if unused := sorted(set(arrays).difference(*names)):
        raise BadInputError(f"{path} has {unused}, but no model has such an input")
    return [{name: arrays[name] for name in own if name in arrays} or None for own in names]


def check_models(args: argparse.Namespace, stack: contextlib.ExitStack) -> list[Prepared]:
    """Each model with the flags that concern it. Reads every file, and starts nothing."""
    TuneSpec(Source(""), _budget(args), search=_search(args)).validate()
    for what, names in (
        ("model is named", [path.stem for path in args.models]),
        ("--shape names", [name for name, _ in args.shape]),
        ("--dim names", [name for name, _ in args.dim]),
    ):
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise BadInputError(f"more than one {what} {twice[0]!r}. Give each once.")
    files = [open_model(path, stack) for path in args.models]
    shapes, dims = dict(args.shape), dict(args.dim)
    sizes.require_known([each for file in files for each in file.inputs], [*shapes], [*dims])
    models = []
    for path, file, arrays in zip(args.models, files, _samples(args.inputs, files), strict=True):
        entry = Entry(
            path,
            shapes={each.name: shapes[each.name] for each in file.inputs if each.name in shapes},
            dims={name: dims[name] for name in sizes.symbols_of(file.inputs) if name in dims},
            inputs=arrays,
            labels=dict(args.label),
            priority=args.priority,
        )
        models.append(prepare(entry, file))
    return models


def connect(args: argparse.Namespace) -> Client:
    if not args.scheduler:
        raise BadInputError("name the scheduler with --scheduler or TRIMFLEET_SCHEDULER")
    return Client(args.scheduler, args.tls, say=say)


def connect_or_embed(
    args: argparse.Namespace, stack: contextlib.ExitStack
) -> tuple[Client, EmbeddedFleet | None]:
    if args.scheduler:
        if args.agent_config:
            raise BadInputError(
                "--agent-config is for an embedded agent, and --scheduler has its own"
            )
        return stack.enter_context(connect(args)), None
    fleet = stack.enter_context(embedded_fleet(args.state, say, args.agent_config or ""))
    return stack.enter_context(Client(fleet.address, patience_s=0)), fleet


def submit(
    client: Client,
    args: argparse.Namespace,
    entries: Sequence[Prepared],
    *,
    resume: bool = False,
    request_id: str | None = None,
    began: float | None = None,
) -> list[Job]:
    usual = Limits()
    return client.submit_group(
        entries,
        budget=_budget(args),
        objective=args.objective,
        options=Options(args.target, SpaceKind(args.space), args.reduced_precision),
        search=_search(args),
        threads=args.threads or 0,
        seed=args.seed,
        limits=Limits(
            args.trial_timeout or usual.timeout_s, args.trial_memory or usual.memory_bytes
        ),
        device_classes=args.device_class,
        every_class=args.every_class,
        resume=resume,
        request_id=request_id,
        began=began,
    )
