"""What the bundle's children do: the agent's own steps, less those that need a compiler."""

from pathlib import Path

from trimfleet.agent.workers import kernel_run, protocol, steps
from trimfleet.agent.workers.exercise import exercise
from trimfleet.agent.workers.replies import reply_to
from trimfleet.compiler.target import Target


def warm_up(scratch: Path) -> None:
    """There is no compiler to warm."""


def _dispatch(step: steps.AnyStep) -> object:
    if isinstance(step, steps.Exercise):
        return exercise(step)
    assert isinstance(step, steps.Run)
    return kernel_run.run(step, Target.of(step.cpu, step.threads, step.gpu))


def perform(start: protocol.Start) -> protocol.Reply:
    return reply_to(start, _dispatch)
