"""What a throttling job's points say, and how to act on it. Pure."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trimfleet.core.device import Device
from trimfleet.core.load import BATCH, CPU_CLOCK, GPU_CLOCK, MEMORY_CLOCK, POWER_LIMIT, Control
from trimfleet.core.serving import Point, Throttled, Variant

_GPU_FLAGS = {
    GPU_CLOCK: ("--lock-gpu-clocks=0,{}", "--reset-gpu-clocks"),
    MEMORY_CLOCK: ("--lock-memory-clocks=0,{}", "--reset-memory-clocks"),
    POWER_LIMIT: ("--power-limit={}", "--power-limit={}"),
}


def latest(points: Sequence[Point]) -> list[Point]:
    """The last point of each setting, so that a longer run takes the place of a sample."""
    return [*{frozenset(point.setting.items()): point for point in points}.values()]


def by_merit(points: Sequence[Point], slo_ms: float) -> list[Point]:
    """The latest points, best first: those within the SLO by energy, then the others by latency."""
    return sorted(latest(points), key=lambda p: (max(p.tail_ms, slo_ms), p.energy_mj))


def front_of(points: Sequence[Point]) -> tuple[Point, ...]:
    """The Pareto front of latency and energy."""
    front: list[Point] = []
    for point in sorted(latest(points), key=lambda point: (point.tail_ms, point.energy_mj)):
        if not front or point.energy_mj < front[-1].energy_mj:
            front.append(point)
    return tuple(front)


def _commands(
    setting: Mapping[str, int], controls: Sequence[Control], device: Device
) -> list[tuple[str, str]]:
    commands = []
    for control in controls:
        value, highest = setting[control.name], control.values[-1]
        if value < highest and control.name in _GPU_FLAGS:
            lower, undo = (
                f"nvidia-smi --id={device.id} {flag}" for flag in _GPU_FLAGS[control.name]
            )
            commands.append((lower.format(value), undo.format(highest)))
        elif value < highest and control.name == CPU_CLOCK:
            command = f"cpupower --cpu {','.join(map(str, device.cores))} frequency-set --max"
            commands.append((f"{command} {value}MHz", f"{command} {highest}MHz"))
    return commands


def judged(
    found: Throttled, slo_ms: float, variants: Mapping[int, Variant], device: Device
) -> Throttled:
    """The outcome with its best setting, its saving and its commands filled in.

    The first point is the default's. A confirmed one within the SLO beats any mere sample.
    """
    ranked = by_merit(found.points, slo_ms)
    best = next((p for p in ranked if p.confirmed and p.tail_ms <= slo_ms), ranked[0])
    default = latest(found.points)[0]
    commands = _commands(best.setting, found.controls, device)
    return replace(
        found,
        default=default,
        best=best,
        meets_slo=best.tail_ms <= slo_ms,
        saving=1 - best.energy_mj / default.energy_mj,
        front=front_of(found.points),
        folder=variants[best.setting[BATCH]].folder,
        sizes=variants[best.setting[BATCH]].sizes,
        apply=tuple(apply for apply, _ in commands),
        undo=tuple(undo for _, undo in commands),
    )
