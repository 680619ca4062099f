"""What the bundle's children do: the agent's own step, which needs no compiler."""

from pathlib import Path

from trimfleet.agent.workers import kernel_run, protocol, steps
from trimfleet.agent.workers.replies import reply_to
from trimfleet.compiler.target import Target


def warm_up(scratch: Path) -> None:
    """There is no compiler to warm."""


def _run(step: steps.AnyStep) -> object:
    assert isinstance(step, steps.Run)
    return kernel_run.run(step, Target.of(step.cpu, step.threads, step.gpu))


def perform(start: protocol.Start) -> protocol.Reply:
    return reply_to(start, _run)
