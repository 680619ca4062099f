"""What to tune, from the flags and the job file. Reads every file, and starts nothing."""

import argparse
import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimfleet.cli.commands.tuning.job_file import (
    BudgetTable,
    JobFile,
    ModelTable,
    is_job_file,
    read_job_file,
)
from trimfleet.client import Entry, Settings
from trimfleet.client.onnx_files.model_file import ModelFile
from trimfleet.client.submission.entry import Calibration, options_for
from trimfleet.client.submission.prepared import Prepared, open_model, prepare
from trimfleet.core.budget import Budget
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import require_known, symbols_of
from trimfleet.core.job_tags import validate_tags
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.model import Options, Source, SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.core.precision_rules import require_narrowing
from trimfleet.core.ranges import Usual
from trimfleet.core.text.units import format_shape
from trimfleet.core.trial import Limits
from trimfleet.core.tune_spec import (
    Search,
    StopRule,
    Strategy,
    TuneSpec,
    validate_versions,
)

_MAX_FOLDER_BYTES = 200


@dataclass(frozen=True)
class PreparedSubmission:
    """The models to tune and the settings that they share, ready for `Client.submit_group`.

    `folders` and `required_speedups` are by a model's title, which is also its jobs' name. A folder
    is within --out, and empty for a model that has it to itself.
    """

    models: list[Prepared]
    settings: Settings
    folders: dict[str, str]
    required_speedups: dict[str, float | None]


def _budget(args: argparse.Namespace, table: BudgetTable) -> Budget:
    def value(name: str, kind: type) -> Any:
        flag = getattr(args, name)
        found = getattr(table, name) if flag is None else flag
        return None if found is None else kind(found)

    goal_s = value("goal", float)
    money, sign = args.money or (None, "")
    if money is None and table.money is not None:
        money, sign = float(table.money), table.money.sign
    return Budget(
        time_s=value("time", float),
        trials=value("trials", int),
        goal_ms=goal_s and goal_s * 1e3,
        energy_j=value("energy", float),
        money=money,
        currency=sign,
        inferences=value("inferences", int),
        deadline_s=value("deadline", float),
    )


def _options(args: argparse.Namespace) -> Options:
    return Options(args.target, SpaceKind(args.space), args.reduced_precision)


def _search(args: argparse.Namespace) -> Search:
    return Search(
        tuner=",".join(args.tuner or ["auto"]),
        filter=FilterMode(args.filter),
        retune=args.retune,
        strategy=Strategy(args.strategy),
        stop=StopRule(args.stop),
        patience=args.patience or 0,
        plateau=args.plateau or 0,
        exclude_sketches=tuple(args.exclude_sketch),
    )


def _settings(args: argparse.Namespace, table: BudgetTable) -> Settings:
    budget, search, default = _budget(args, table), _search(args), Limits()
    TuneSpec(Source(""), budget, search=search).validate()
    return {
        "budget": budget,
        "objective": args.objective,
        "options": _options(args),
        "search": search,
        "threads": args.threads or 0,
        "seed": args.seed,
        "limits": Limits(
            args.trial_timeout or default.timeout_s, args.trial_memory or default.memory_bytes
        ),
        "device_classes": args.device_class,
        "every_class": args.every_class,
    }


def _folder_name(name: str) -> str:
    """One visible folder, on any file system that the result may be copied to."""
    safe = re.sub(r'[\x00-\x1f\x7f/\\<>:"|?*]|^[.-]|[. ]$', "_", name)
    return safe.encode()[:_MAX_FOLDER_BYTES].decode(errors="ignore")


def _require_unique(what: str, names: Iterable[str], advice: str = "Give each once.") -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise BadInputError(f"more than one {what} {twice[0]!r}. {advice}")


def _job_file(paths: Sequence[Path]) -> tuple[JobFile, list[str]]:
    """The job file that was given, or one that lists the paths; and each model's folder."""
    if not any(map(is_job_file, paths)):
        stems = [path.stem for path in paths]
        _require_unique("model is named", stems, "Give each once, or name them in a job file.")
        return JobFile(model=tuple(map(ModelTable, paths))), stems if len(paths) > 1 else [""]
    if len(paths) > 1:
        raise BadInputError("give one job file, and list every model in it")
    jobs = read_job_file(paths[0])
    names = [Entry(table.path, name=table.name).title for table in jobs.model]
    folders, advice = list(map(_folder_name, names)), f"Give each its own `name` in {paths[0]}."
    _require_unique("model is named", names, advice)
    _require_unique("model would go to the folder", folders, advice)
    return jobs, folders


def _samples(path: Path | None, files: Sequence[ModelFile]) -> Sequence[dict[str, Any] | None]:
    """Of several models, each takes the arrays that are named like its inputs."""
    if path is None:
        return [None] * len(files)
    from trimfleet.client.submission import sample

    arrays = sample.read(path)
    if len(files) == 1 or sample.is_positional(arrays):
        return [arrays] * len(files)
    names = [[each.name for each in file.inputs] for file in files]
    if unused := sorted(set(arrays).difference(*names)):
        raise BadInputError(f"{path} has {unused}, but no model has such an input")
    return [{name: arrays[name] for name in own if name in arrays} or None for own in names]


def _precision(args: argparse.Namespace, table: ModelTable) -> Precision:
    reduced = Precision.FLOAT16 if args.reduced_precision else None
    return Precision(args.precision or reduced or table.precision or Precision.OWN)


def _calibrations(
    args: argparse.Namespace, tables: Sequence[ModelTable], files: Sequence[ModelFile]
) -> Sequence[Calibration | None]:
    """What --calibration has for each model. It concerns only those that are narrowed."""
    narrows = any(_precision(args, table).narrows for table in tables)
    require_narrowing(
        Options(args.target),
        calibration=bool(args.calibration) and (args.target != "cpu" or not narrows),
        max_error=bool(args.max_error) and not narrows,
    )
    if args.calibration and (len(files) == 1 or args.calibration.is_dir()):
        return [args.calibration] * len(files)
    return _samples(args.calibration, files)


def _with_precision(
    entry: Entry, args: argparse.Namespace, table: ModelTable, calibration: Calibration | None
) -> Entry:
    """`--precision float32` also sets aside the table's calibration data and error bound."""
    precision = _precision(args, table)
    if args.precision and not precision.narrows:
        return dataclasses.replace(entry, precision=precision)
    max_error = args.max_error
    if not precision.narrows:
        calibration = max_error = None
    max_error = max_error or table.max_error
    return dataclasses.replace(
        entry,
        precision=precision,
        calibration=calibration or table.calibration,
        max_error=max_error and float(max_error),
    )


def _may_vary(name: str, file: ModelFile) -> bool:
    """Whether the model has a size of that name, or an axis such as `x.2`."""
    inputs = [each.name for each in file.inputs]
    return name in symbols_of(file.inputs) or name.rpartition(".")[0] in inputs


def _usual(given: Sequence[Usual], file: ModelFile, files: Sequence[ModelFile]) -> list[Usual]:
    """Without the sizes that only the other models have. One that none has stays, to be refused."""

    def concerns(name: str) -> bool:
        return _may_vary(name, file) or not any(_may_vary(name, other) for other in files)

    own = [Usual({n: s for n, s in e.sizes.items() if concerns(n)}, e.weight) for e in given]
    return [each for each in own if each.sizes]


def _entry(
    args: argparse.Namespace, table: ModelTable, file: ModelFile, sample: dict[str, Any] | None
) -> Entry:
    """With the flags that concern this model in place of the table's values."""
    names, symbols = [each.name for each in file.inputs], symbols_of(file.inputs)
    shaped = [each for each in file.inputs if each.name in dict(args.shape)]
    dims = {name: n for name, n in table.dims.items() if name not in symbols_of(shaped)}
    shapes = table.shapes | {name: shape for name, shape in args.shape if name in names}
    return Entry(
        table.path,
        name=table.name,
        shapes={name: format_shape(shape) for name, shape in shapes.items()},
        dims={**dims, **{name: str(size) for name, size in args.dim if name in symbols}},
        inputs=sample or table.inputs,
        labels={key: str(value) for key, value in table.labels.items()} | dict(args.label),
        tags={key: str(value) for key, value in table.tags.items()} | dict(args.tag),
        goal_ms=table.goal * 1e3 if table.goal and not args.goal else None,
        inferences=int(table.inferences) if table.inferences and not args.inferences else None,
        priority=float(args.priority or table.priority or 1),
        exclude_sketches=table.exclude_sketches,
        versions=args.versions or table.versions,
    )


def read_submission(args: argparse.Namespace, stack: contextlib.ExitStack) -> PreparedSubmission:
    """Models that had to be converted last as long as `stack`."""
    jobs, folders = _job_file(args.models)
    submission = PreparedSubmission([], _settings(args, jobs.budget), {}, {})
    options = _options(args)
    shapes, dims = [name for name, _ in args.shape], [name for name, _ in args.dim]
    _require_unique("--shape names", shapes)
    _require_unique("--dim names", dims)
    files = [open_model(table.path, stack) for table in jobs.model]
    require_known([each for file in files for each in file.inputs], shapes, dims)
    samples = _samples(args.inputs, files)
    rows = jobs.model, folders, files, samples, _calibrations(args, jobs.model, files)
    for table, folder, file, sample, calibration in zip(*rows, strict=True):
        entry = _with_precision(_entry(args, table, file, sample), args, table, calibration)
        entry = dataclasses.replace(entry, usual=_usual(args.usual, file, files) or table.usual)
        try:
            options_for(entry, options)
            validate_tags(entry.tags or {})
            validate_versions(entry.versions or 1, options.target)
        except BadInputError as error:
            raise BadInputError(f"{entry.title}: {error}") from None
        submission.models.append(prepare(entry, file, options))
        submission.folders[entry.title] = folder
        submission.required_speedups[entry.title] = args.require_speedup or table.require_speedup
    return submission
