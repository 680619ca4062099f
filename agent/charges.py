"""The costs of work whose answer nobody got, kept until their scheduler's stream takes them."""

from trimfleet.core.cost import Charge, Cost, Payer

# A scheduler that never comes back must not make the agent grow.
_MOST_PAYERS = 1000


class Charges:
    """What each payer still has to be told. Each cost is taken once."""

    def __init__(self) -> None:
        self._untold: dict[Payer, Cost] = {}

    def add(self, payer: Payer, cost: Cost) -> None:
        self._untold[payer] = self._untold.get(payer, Cost()) + cost
        if len(self._untold) > _MOST_PAYERS:
            del self._untold[next(iter(self._untold))]

    def take(self, site: str) -> list[Charge]:
        payers = [payer for payer in self._untold if payer.site == site]
        return [Charge(payer, self._untold.pop(payer)) for payer in payers]
