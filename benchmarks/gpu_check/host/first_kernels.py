"""The first stage: finds a way in which the runner works, and sees it recover from a fault."""

import asyncio

from benchmarks.gpu_check.host.results import RunnerWorks
from benchmarks.gpu_check.host.runner import runner_for
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.plan import Plan
from trimfleet.agent.workers.protocol import Ending


async def _try(stage: Stage, plan: Plan) -> None:
    for sandboxed, where in ((True, "inside"), (False, "outside")):
        async with runner_for(stage, plan, sandboxed=sandboxed) as runner:
            reply = await runner.attempt(plan.sound)
            if reply.ending is not Ending.DONE:
                stage.problem(f"a sound kernel fails {where} the sandbox: {reply.message}")
                continue
            stage.results.add(RunnerWorks(sandboxed))
            reply = await runner.run(plan.faulting.definition, plan.faulting.kernel)
            print(f"the faulting kernel: {reply.message}")
            if reply.ending is not Ending.FAILED:
                stage.problem(f"the faulting kernel ended as {reply.ending}: {reply.message}")
            return


if __name__ == "__main__":
    asyncio.run(_try(Stage.given(), Plan.read()))
