"""The flags of `tune`, `submit` and `plan`."""

import argparse
from typing import Any

from trimfleet.cli.arguments.common import (
    add_command,
    add_connection,
    add_embedding,
    add_requirement,
)
from trimfleet.cli.arguments.values import LABELS, TAGS, checked, path, whole
from trimfleet.core.text import size_text, units
from trimfleet.core.versions import MOST_VERSIONS

_EXAMPLES = """\
examples:
  trimfleet tune model.onnx --out tuned/ --time 90s
  trimfleet tune bert.onnx --out tuned/ --dim batch=1 --dim sequence=128
  trimfleet tune bert.onnx --out tuned/ --dim batch=1 --dim sequence=1..256 --usual sequence=24
  trimfleet tune bert.onnx --out tuned/ --inputs sample.npz --require-speedup 1.2
  trimfleet tune model.onnx --out tuned/ --precision int8 --calibration samples.npz
  trimfleet tune model.onnx --out tuned/ --target cuda --precision float16
  trimfleet tune program.pt2 --out tuned/ --threads 4
  trimfleet tune jobs.toml --out tuned/ --scheduler 127.0.0.1:7410"""


def _add_precision_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "precision",
        "A float model may multiply in a narrower type: bfloat16 or int8 on a CPU, and tf32, "
        "float16 or bfloat16 on a GPU's tensor cores.",
    ).add_argument
    add(
        "--precision",
        type=checked(units.parse_precision),
        choices=("float32", "tf32", "float16", "bfloat16", "int8", "auto"),
        help="auto, on a CPU, takes the fastest type within --max-error; default: the model's own "
        "types",
    )
    add("--reduced-precision", action="store_true", help="another name for --precision float16")
    add(
        "--calibration",
        type=path,
        metavar="FILE.npz",
        help="real inputs, which int8 needs: an array for each input with one more leading axis, "
        "or a folder of --inputs files",
    )
    add(
        "--max-error",
        type=checked(units.parse_share),
        metavar="0.02",
        help="bounds the relative RMS error of each float output; default: 0.02",
    )


def _add_job_flags(command: argparse.ArgumentParser) -> None:
    seconds = checked(units.parse_seconds)
    command.add_argument(
        "models",
        nargs="+",
        type=path,
        metavar="MODEL",
        help="an ONNX file, a .pt2 file that you trust, or one .toml job file",
    )
    add = command.add_argument_group(
        "when to stop",
        "Tuning stops at the first limit that it reaches, or when more gains are unlikely. Several "
        "models share one --time, --trials, --energy and --money.",
    ).add_argument
    add("--time", type=seconds, metavar="90s", help="wall time, the final build included")
    add("--trials", type=whole(0), metavar="N", help="candidates to measure; 0 only builds")
    add(
        "--energy",
        type=checked(units.parse_joules),
        metavar="20kJ",
        help="energy, measured or estimated",
    )
    add(
        "--money",
        type=checked(units.parse_money),
        metavar="0.50",
        help="the cost at the agents' prices",
    )
    add("--goal", type=seconds, metavar="12ms", help="a latency that is good enough")
    add(
        "--inferences",
        type=checked(units.parse_count),
        metavar="20M",
        help="how often the model will run in all: stop when tuning costs more than it saves",
    )
    add(
        "--deadline",
        type=seconds,
        metavar="2h",
        help="not a limit: Slurm pools add agents so that tuning ends within this time",
    )
    add(
        "--stop",
        choices=("auto", "published", "budget"),
        default="auto",
        help="auto (the default) stops when more gains are unlikely, published also by the Trimmer "
        "paper's rule, and budget only at a limit",
    )
    add(
        "--plateau",
        type=whole(1),
        metavar="N",
        help="end a job that competes for devices after N epochs without a gain; default: 3",
    )
    add = command.add_argument_group("what to tune for").add_argument
    add(
        "--target",
        type=checked(units.parse_target),
        default="cpu",
        metavar="cpu|cuda|cuda:sm_90",
        help="the kind of device; with --trials 0, a named GPU may be absent; default: cpu",
    )
    add(
        "--objective",
        choices=("latency", "energy", "edp"),
        default="latency",
        help="what to minimise; edp is energy times latency; default: latency",
    )
    add(
        "--threads",
        type=whole(1),
        metavar="N",
        help="the threads that the model will run on; default: every core of the device",
    )
    add(
        "--versions",
        type=whole(1, MOST_VERSIONS),
        metavar="N",
        help="keep up to N kernels for each operator, for `serve` to choose between; default: 1",
    )
    add(
        "--shape",
        type=checked(size_text.parse_shape),
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="the sizes of an input with a symbolic shape, each a number or a range as in "
        "1x3x32..960x32..960; repeat for several",
    )
    add(
        "--dim",
        type=checked(size_text.parse_dim),
        action="append",
        default=[],
        metavar="batch=1",
        help="a named size, in every input that has it: a number, a range as in batch=1..32, or a "
        "sum as in total=past+length; repeat for several",
    )
    add(
        "--usual",
        type=checked(size_text.parse_usual),
        action="append",
        default=[],
        metavar="batch=1,length=24:5",
        help="the sizes that most calls have, which tuning favours, with an optional weight after "
        "the colon; repeat for several",
    )
    add(
        "--inputs",
        type=path,
        metavar="FILE.npz",
        help="your own sample for the check, an array for each input; it also fixes the sizes that "
        "have no range",
    )
    add("--label", **LABELS, help="only agents with this label; repeat for several")
    add("--tag", **TAGS)
    add(
        "--device-class",
        action="append",
        default=[],
        metavar="CLASS",
        help="only this class, as `agents` names it; repeat for a job on each",
    )
    add("--every-class", action="store_true", help="a job for each connected class")
    _add_precision_flags(command)
    add = command.add_argument_group("the search").add_argument
    add(
        "--space",
        choices=("own", "metaschedule"),
        default="own",
        help="whose sketches to search: ours (the default), or those of TVM's MetaSchedule",
    )
    add(
        "--exclude-sketch",
        action="append",
        default=[],
        metavar="NAME",
        help="never use this sketch, such as winograd; repeat for several",
    )
    add(
        "--tuner",
        action="append",
        metavar="NAME",
        help="auto (the default), random, grid, genetic or annealing; give several to race them",
    )
    add(
        "--strategy",
        choices=("survey", "sequential"),
        default="survey",
        help="give trials to the tasks that may gain most (the default), or tune one at a time",
    )
    add(
        "--patience",
        type=whole(1),
        metavar="N",
        help="with --strategy sequential, end a task after N trials without a gain",
    )
    add(
        "--priority",
        type=checked(units.parse_number),
        metavar="X",
        help="the job's weight when it competes for devices; default: 1",
    )
    add(
        "--filter",
        choices=("on", "off", "published"),
        default="on",
        help="whether a network drops candidates that it predicts to be slow; published is the "
        "Trimmer paper's filter; default: on",
    )
    add("--retune", action="store_true", help="ignore earlier trials, and replace them")
    add(
        "--seed",
        type=whole(0, 2**63 - 1),
        default=0,
        metavar="N",
        help="seeds the order of the search; default: 0",
    )
    add(
        "--trial-timeout",
        type=seconds,
        metavar="30s",
        help="the time that one candidate's build or run may take; default: 30s",
    )
    add(
        "--trial-memory",
        type=checked(units.parse_bytes),
        metavar="4GiB",
        help="the memory that one candidate's build or run may take; default: 4GiB",
    )


def add_tune(commands: Any) -> None:
    more = "Ctrl-C delivers the best so far, and the same command resumes."
    tune = add_command(
        commands, "tune", "tuning.tune:run", "tune models, and write them to a folder", more
    )
    tune.add_argument(
        "--out",
        type=path,
        required=True,
        metavar="DIR",
        help="the folder for the model; several go to DIR/NAME each",
    )
    add_requirement(tune, _EXAMPLES)
    add_embedding(tune)
    _add_job_flags(tune)


def add_submit(commands: Any) -> None:
    summary = "start jobs on a scheduler, and return at once"
    submit = add_command(commands, "submit", "tuning.submit:run", summary)
    add_connection(submit)
    submit.add_argument(
        "--request-id",
        metavar="ID",
        help="a submission with an id that was used before returns the same jobs",
    )
    submit.set_defaults(require_speedup=None)
    _add_job_flags(submit)


def add_plan(commands: Any) -> None:
    more = (
        "It takes the flags of `tune`, and starts nothing. Exits with 3 if no mix meets --deadline."
    )
    plan = add_command(
        commands,
        "plan",
        "tuning.plan:run",
        "forecast tuning, and find the cheapest mix of pools",
        more,
    )
    plan.set_defaults(require_speedup=None)
    add_embedding(plan)
    _add_job_flags(plan)
