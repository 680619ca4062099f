"""The totals that the live page and the metrics show."""

from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.data.totals import Totals, figures_of
from trimfleet.scheduler.jobs.waiting import WAITING
from trimfleet.scheduler.store import Store


async def tally(store: Store, currency: str, teams: Visible = None) -> Totals:
    """Totals over every job of the teams, deleted ones included."""
    ended, unfinished = await store.usage.ended_and_unfinished(teams)
    totals = Totals(currency=currency)
    totals.add(ended)
    for job in unfinished:
        totals.add(figures_of(job))
        totals.without_agent += job.activity.startswith(WAITING)
    return totals
