"""The flags of the commands that advise on serving."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from trimfleet.cli.arguments.common import add_command, add_embedding, add_epilog
from trimfleet.cli.arguments.values import LABELS, SIZES, TAGS, checked, path, whole
from trimfleet.core.text import units
from trimfleet.core.text.size_text import parse_named_sizes
from trimfleet.core.text.time_units import TRACE_UNITS, parse_trace_unit

_EXIT_STATUS = """\
exit status:
  0 done, 1 failed, 2 bad input, 130 interrupted
  3 nothing was found that meets the SLO"""
_THROTTLE = """\
examples:
  trimfleet throttle tuned/ --slo 20ms
  trimfleet throttle ranged/ --slo 20ms --sizes sequence_length=24
  trimfleet throttle batch1/ batch4/ batch16/ --slo 50ms --report throttle.html"""
_COLOCATE = """\
examples:
  trimfleet colocate tuned/* --slo 100ms --rate 20
  trimfleet colocate a/ b/ --slo 100ms --slo b=30ms --rate a=50 --trace b=arrivals.csv
  trimfleet colocate a/ b/ --slo 100ms --rate 20 --sizes a=batch=1,length=24"""


def _model_and_sizes(text: str) -> tuple[str, dict[str, int]]:
    """batch=1,length=24, or for one model NAME=batch=1,length=24."""
    if named := re.fullmatch(r"([^=]*)=([^=,]*=.*)", text):
        return named[1].strip(), parse_named_sizes(named[2])
    return "", parse_named_sizes(text)


def _add_shared(command: argparse.ArgumentParser, examples: str) -> None:
    add, seconds = command.add_argument, checked(units.parse_seconds)
    add(
        "--percentile",
        type=checked(units.parse_percentile),
        default=99.0,
        metavar="99",
        help="the percentile of latency that the SLO bounds; default: 99",
    )
    add(
        "--sample-time",
        type=seconds,
        default=2.0,
        metavar="2s",
        help="the length of one measurement; default: 2s",
    )
    add("--time", type=seconds, metavar="5m", help="a limit on the job's wall time")
    add("--energy", type=checked(units.parse_joules), metavar="20kJ", help="a limit on its energy")
    add("--money", type=checked(units.parse_money), metavar="0.50", help="a limit on its price")
    add("--label", **LABELS, help="only agents with this label; repeat for several")
    add("--tag", **TAGS)
    add(
        "--seed",
        type=whole(0, 2**63 - 1),
        default=0,
        metavar="N",
        help="seeds its random choices; default: 0",
    )
    add("--report", type=path, metavar="FILE", help="also write the report, as HTML")
    add_embedding(command)
    add_epilog(command, f"{examples}\n\n{_EXIT_STATUS}")


def add_serving(commands: Any) -> None:
    more = "Ctrl-C shows what is known so far, and the same command resumes."
    summary = "find the setting with the least energy that meets an SLO"
    throttle = add_command(commands, "throttle", "serving.run:throttle", summary, more)
    add = throttle.add_argument
    add(
        "folders",
        nargs="+",
        type=path,
        metavar="DIR",
        help="one model: a folder tuned for a range of batch sizes, or a folder for each size",
    )
    add(
        "--slo",
        type=checked(units.parse_seconds),
        required=True,
        metavar="20ms",
        help="the bound on a call's tail latency",
    )
    add("--sizes", **SIZES)
    add(
        "--batch",
        default="",
        metavar="NAME",
        help="the range that is the batch size; default: that of the first axis",
    )
    add("--samples", type=whole(1, 200), metavar="N", help="settings to measure; default: 15")
    add(
        "--device-class", default="", metavar="CLASS", help="default: the model's own, if connected"
    )
    _add_shared(throttle, _THROTTLE)

    summary = "find which models can share a device, and the cheapest placement"
    colocate = add_command(commands, "colocate", "serving.run:colocate", summary, more)
    add = colocate.add_argument

    def for_each(flag: str, parse: Callable[[str], object], metavar: str, said: str) -> None:
        def named(text: str) -> tuple[str, object]:
            name, _, value = text.partition("=") if parse is path else text.rpartition("=")
            return (name.strip(), parse(value)) if "=" in text else ("", parse(text))

        add(
            flag,
            type=checked(named),
            action="append",
            default=[],
            metavar=f"[NAME=]{metavar}",
            help=f"{said}; for all models, or with NAME= for one",
        )

    add(
        "folders",
        nargs="+",
        type=path,
        metavar="DIR",
        help="tuned models; each goes by its folder's name",
    )
    for_each("--slo", units.parse_seconds, "50ms", "the bound on the tail latency")
    for_each("--rate", units.parse_rate, "100", "calls a second, or as 600/min")
    for_each("--trace", path, "FILE", "a CSV file of arrival times, in place of Poisson ones")
    for_each("--trace-column", str, "COLUMN", "the heading or the number of the trace's column")
    for_each("--trace-unit", parse_trace_unit, "ms", f"the trace's unit: {', '.join(TRACE_UNITS)}")
    add(
        "--sizes",
        type=checked(_model_and_sizes),
        action="append",
        default=[],
        metavar="[NAME=]SIZE=N,...",
        help="the sizes at which models with ranges are called, or with NAME= one model; default: "
        "the --usual size with the highest weight",
    )
    add(
        "--device-class",
        action="append",
        default=[],
        metavar="CLASS",
        help="a class to measure on; repeat for several; default: every connected one",
    )
    _add_shared(colocate, _COLOCATE)
