"""Packs the bundle: `python -m benchmarks.gpu_check.pack TARGET ARCHIVE`."""

import argparse
import multiprocessing
import shutil
import sys
import tarfile
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import msgspec

from benchmarks.gpu_check import networks
from benchmarks.gpu_check.packing import kernels
from benchmarks.gpu_check.packing.packages import add_packages
from benchmarks.gpu_check.packing.suites import cases_of, suite_of
from benchmarks.gpu_check.plan import PLAN, Plan
from trimfleet.agent.devices import discover_cpu, gpu_compiler
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.device import Device, absent_gpu
from trimfleet.core.precision import Precision
from trimfleet.core.text.units import format_bytes, parse_target

_PRECISIONS = (Precision.FLOAT16, Precision.TF32, Precision.FLOAT32, Precision.BFLOAT16)
# The suites of the first two networks in the first two precisions are the visit's main result.
_LEADING = 2
# Leaves room within 64 MiB for a checkout of the project.
_MOST_BYTES = 52 * 2**20


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    add = parser.add_argument
    add("target", help="a GPU's architecture, such as cuda:sm_90; or cpu, which is --small")
    add("archive", type=Path)
    add("--candidates", type=_count, default=12, help="to tune each task among (default: 12)")
    add("--variants", type=_count, help="of each sketch to check in each precision (default: all)")
    add(
        "--precisions",
        nargs="+",
        type=Precision,
        choices=_PRECISIONS,
        default=_PRECISIONS[:3],
        help="to tune in, the most wanted first (default: float16 tf32 float32)",
    )
    add("--small", action="store_true", help="tune tiny networks, and check only --precisions")
    add("--pythons", nargs="+", choices=("3.11", "3.12"), default=("3.11", "3.12"))
    args = parser.parse_args()
    if parse_target(args.target) == "cuda":
        parser.error("name the GPU's architecture, as in TARGET=cuda:sm_90")
    if parse_target(args.target) == "cpu":  # Its models travel with their weights.
        args.small, args.precisions = True, [Precision.FLOAT32]
    return args


def _device(wanted: str) -> Device:
    arch, device = parse_target(wanted).partition(":")[2], discover_cpu()
    if not arch:
        return msgspec.structs.replace(device, extensions=())
    return Device("absent", device.cpu, device.cores, 1, gpu_compiler(), absent_gpu(arch))


def _planned(args: argparse.Namespace, device: Device, pool: Executor, root: Path) -> Plan:
    """Writes the models and the kernels."""
    target = Target.of(device.cpu, device.threads, device.gpu)
    tuned = networks.TUNED_SMALL if args.small else networks.TUNED
    precisions = list(dict.fromkeys(args.precisions))
    pairs = [(network, precision) for precision in precisions for network in tuned]
    leading = [(n, p) for n, p in pairs if n in tuned[:_LEADING] and p in precisions[:_LEADING]]
    suites_made = [
        # The others get fewer candidates, since packing and the visit are both short of time.
        pool.submit(suite_of, *pair, target, count, root)
        for pairs, count in (
            (leading, args.candidates),
            ([pair for pair in pairs if pair not in leading], 1 + args.candidates // 3),
        )
        for pair in pairs
    ]
    checked = precisions if args.small else _PRECISIONS
    cases_made = [
        pool.submit(cases_of, networks.CHECKED, precision, target, args.variants)
        for precision in sorted(checked, key=lambda each: each is Precision.FLOAT32)
    ]
    suites = [made.result() for made in suites_made]
    # A kernel that several precisions share counts for the last, which is float32.
    cases = {case.kernel.file: case for made in cases_made for case in made.result()}
    wanted = {case.kernel.file: (case.definition, case.kernel) for case in cases.values()}
    for layer in (layer for suite in suites for layer in suite.layers):
        wanted |= {kernel.file: (layer.task.definition, kernel) for kernel in layer.kernels}
    print(f"building {len(wanted)} kernels, of which {len(cases)} are to check", flush=True)
    builds = [
        pool.submit(kernels.build, Workload.decode(definition), kernel, target, root)
        for definition, kernel in wanted.values()
    ]
    for build, (definition, kernel) in zip(builds, wanted.values(), strict=True):
        if error := build.exception():
            pool.shutdown(cancel_futures=True)
            error.add_note(f"while building {kernel.candidate.key} of {definition.decode()}")
            raise error
    sound, faulting = kernels.build_controls(target, root)
    return Plan(device, sound, faulting, list(cases.values()), suites, len(leading))


def main() -> None:
    args, began = _arguments(), time.monotonic()
    device, forking = _device(args.target), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name, "gpu-check")
        (root / kernels.FOLDER).mkdir(parents=True)
        add_packages(root, Path(name), args.pythons)
        with ProcessPoolExecutor(len(device.cores), forking) as pool:
            (root / PLAN).write_bytes(msgspec.json.encode(_planned(args, device, pool, root)))
        shutil.copy(Path(__file__).with_name("launch.py"), root / "__main__.py")
        args.archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(args.archive, "w:gz", compresslevel=6) as tar:
            tar.add(root, root.name)
    size = args.archive.stat().st_size
    print(f"{args.archive}: {format_bytes(size)}, packed in {time.monotonic() - began:.0f} s")
    if size > _MOST_BYTES:
        sys.exit(f"that is over {format_bytes(_MOST_BYTES)}. Lower --candidates or --pythons.")
    print(
        f"On the host, run:\n    python3 -m tarfile -e {args.archive.name} . && python3 gpu-check"
    )


if __name__ == "__main__":
    main()
