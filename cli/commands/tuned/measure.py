"""`trimfleet measure` and `trimfleet profile`."""

import argparse
import contextlib

import msgspec

from trimfleet.cli.exit_status import DONE
from trimfleet.cli.output import summary
from trimfleet.cli.output.json_lines import print_json
from trimfleet.cli.output.listing import aligned
from trimfleet.cli.output.progress import console
from trimfleet.cli.session.connecting import connect_or_embed
from trimfleet.core.manifest import read_manifest
from trimfleet.core.model import Performance
from trimfleet.core.ranges import format_sizes
from trimfleet.core.run_sizes import sizes_for
from trimfleet.core.text.units import format_rate
from trimfleet.core.text.user_text import printable


def _total_us(found: Performance) -> float:
    return sum(kernel.total_us for kernel in found.kernels)


def _kernel_table(found: Performance) -> str:
    width = max(len(kernel.name) for kernel in found.kernels)
    lines = [f"{'KERNEL':{width}}  CALLS        MS  SHARE  OF ROOFLINE   CANDIDATE"]
    for k in found.kernels:
        roofline = "" if k.of_roofline is None else f"{k.of_roofline:4.0%} {k.bound}"
        figures = f"{k.calls:5}  {k.total_us / 1e3:8.3f}  {k.total_us / _total_us(found):5.1%}"
        lines.append(printable(f"{k.name:{width}}  {figures}  {roofline:12}  {k.candidate}"))
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    sizes_for(read_manifest(args.folder), args.sizes, str(args.folder))
    with contextlib.ExitStack() as stack:
        client, _ = connect_or_embed(args, stack)
        found = client.measure(
            args.folder,
            threads=args.threads or 0,
            labels=dict(args.label),
            device_class=args.device_class,
            profile=args.verb == "profile",
            sizes=args.sizes,
        )
    if args.json:
        figures = msgspec.to_builtins(found)
        for kernel in figures["kernels"]:
            kernel["share"] = kernel["total_us"] / _total_us(found)
        print_json(figures)
        return DONE
    energy = summary.per_inference(found.energy_mj, found.energy_source)
    rows = [
        ("device", f"{found.device_class} on {found.agent}"),
        ("sizes", format_sizes(found.sizes)),
        ("latency", f"{found.latency_ms:.3g} ms; 99th percentile {found.p99_ms:.3g} ms"),
        ("throughput", f"{format_rate(found.per_second)} a second, one call at a time"),
        ("energy", f"{energy or 'unavailable'} ({found.energy_note})"),
    ]
    if peak := found.roofline:
        reading = f"weights {peak.weight_gb_per_s:.0f} GB/s, cache {peak.cache_gb_per_s:.0f} GB/s"
        narrow = "".join(f", {n:.0f} in {name}" for name, n in sorted(peak.narrow_gflops.items()))
        rows.append(("roofline", f"{peak.gflops:.0f} GFLOP/s{narrow}; {reading}"))
    if found.kernels:
        rows.append(("in kernels", f"{_total_us(found) / 1e3:.3g} ms, timed one by one"))
    console(stderr=False).print(aligned(rows), soft_wrap=True)
    if found.kernels:
        console(stderr=False).print(f"\n{_kernel_table(found)}", markup=False, soft_wrap=True)
    return DONE
