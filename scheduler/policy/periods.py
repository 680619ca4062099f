"""The periods of quotas, in UTC. Pure: the time is passed in."""

import datetime

from trimfleet.scheduler.data.teams import Period


def period_around(now: float, period: Period) -> tuple[float, float]:
    """When the period that includes `now` began, and when it ends. A week begins on Monday."""
    moment = datetime.datetime.fromtimestamp(now, datetime.UTC)
    start = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        end = start + datetime.timedelta(days=1)
    elif period == "week":
        start -= datetime.timedelta(days=start.weekday())
        end = start + datetime.timedelta(weeks=1)
    else:
        start = start.replace(day=1)
        end = (start + datetime.timedelta(days=31)).replace(day=1)
    return start.timestamp(), end.timestamp()
