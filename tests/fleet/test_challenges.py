"""A kernel that wins its trial is delivered only if it also wins inside the model."""

from benchmarks.replay import Recording, ReplayAgent
from support import landscape
from trimfleet.core.model import Analysis, Selection
from trimfleet.proto.convert import parse


class Contrary(ReplayAgent):
    """Inside the model, every new kernel of the first task that gets one loses."""

    async def start(self, address, blobs):
        self.losing, self.deliveries, self.first = None, [], None
        return await super().start(address, blobs)

    async def Evaluate(self, request, context):
        response = await super().Evaluate(request, context)
        new, *old = (parse(each, Selection).candidates for each in request.selections)
        self.first = self.first or new
        if request.deliver:
            self.deliveries.append([new, *old])
        elif old:
            changed = [a.workload for a, b in zip(new, old[0], strict=True) if a != b]
            self.losing = self.losing or changed[0]
            changes = {each: 0.01 if each == self.losing else -0.01 for each in changed}
            response.evaluation.changes.update(changes)
            response.evaluation.ratio = 1 + sum(changes.values())
            response.evaluation.latency_ms *= 3  # The host has become slow.
        return response


def test_the_loser_stays_out_and_the_curve_shows_gains_and_no_drift(site):
    agent = site.replay("a", kind=Contrary, trial_s=0)
    tasks = landscape.task("a"), landscape.task("b")
    costs = {c.key: landscape.cost(tasks[0], c) or 999 for c in landscape.everything(tasks[0])}
    agent.recording = Recording(Analysis(tasks, 0), {"a": costs, "b": costs})
    client = site.start_scheduler("a")
    model = site.model()
    job = client.wait(client.submit(model)[0].id)
    ((delivered,),) = agent.deliveries
    changed = {new.workload for new, old in zip(delivered, agent.first, strict=True) if new != old}
    assert changed and agent.losing not in changed
    assert list(job.progress.overruled) == list(job.progress.upheld) == [agent.losing]
    assert job.progress.latency_ms < job.progress.first_ms
    assert not job.result.notes

    assert client.wait(client.submit(model)[0].id).progress.trials == 0
    assert agent.deliveries[1] == [delivered]
