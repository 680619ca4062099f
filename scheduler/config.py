"""A scheduler's settings. docs/fleet.md and docs/site.md describe each key."""

import re
import socket
from collections import Counter
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from trimfleet.core.errors import BadInputError
from trimfleet.core.teams import own_team
from trimfleet.core.text.config import Age, Currency, DaemonConfig, Seconds, require_prices_in
from trimfleet.core.text.currencies import DEFAULT_CURRENCY
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.data.teams import Team, Teams, require_distinct_names
from trimfleet.transport import channels
from trimfleet.transport.identity import NAME_PATTERN

_SHORTEST_LEASE_S = 2


class SchedulerConfig(DaemonConfig, frozen=True):
    agents: tuple[str, ...] = ()
    wait_for_agent: Seconds = Seconds(3600)
    calibrate_every: Seconds = Seconds(30)
    max_jobs_per_user: Annotated[int, Meta(ge=1)] = 500
    retrain_every: Annotated[int, Meta(ge=0)] = 500
    http: str = ""
    expose_http: bool = False
    http_login: bool | None = None
    metrics_teams: tuple[str, ...] = ()
    store: str = ""
    blobs: Path | None = None
    lease: Seconds = Seconds(8)
    schedulers: tuple[str, ...] = ()
    pools: tuple[Pool, ...] = ()
    pool_ca: Path | None = None
    usual_deadline: Seconds = Seconds(600)
    ask_slurm_every: Seconds = Seconds(10)
    keep_jobs: Age | None = None
    keep_audit: Seconds = Seconds(730 * 86_400)
    use_teams: bool = False
    teams: tuple[Team, ...] = ()
    currency: Currency = Currency(DEFAULT_CURRENCY)

    def site_teams(self) -> Teams:
        return Teams(self.teams, in_use=self.use_teams)

    def page_has_login(self) -> bool:
        """Whether the live page is served over TLS, and only to holders of a certificate."""
        return self.use_teams or bool(self.http_login)

    def own_address(self) -> str:
        return channels.reachable(self.listen)

    def site_addresses(self) -> tuple[str, ...]:
        """The addresses at which the pools' agents register."""
        return channels.addresses_in(self.schedulers) or (self.own_address(),)

    def _validate_teams(self) -> None:
        require_distinct_names(self.teams)
        if self.teams and not self.use_teams:
            raise BadInputError("[[teams]] has no effect without `use_teams = true`. Add that.")
        if self.use_teams and not self.tls:
            raise BadInputError(
                "`use_teams` needs [tls]: a certificate names its holder's team, and without one "
                "every caller is an admin. See `trimfleet certs`."
            )

    def site_name(self) -> str:
        """What tells this site from another to an agent. It lasts across restarts."""
        return ",".join(sorted(self.schedulers)) or f"{socket.gethostname()} {self.listen}"

    def _validate_page(self) -> None:
        if self.http_login and not self.tls:
            raise BadInputError("`http_login` needs [tls]: the login is a certificate.")
        if self.http_login is False and self.use_teams:
            raise BadInputError(
                "with `use_teams`, a page without a login would show every team's jobs. Drop "
                '`http_login = false`, or serve no page with `http = "off"`.'
            )
        if self.metrics_teams and not self.use_teams:
            raise BadInputError("`metrics_teams` has no effect without `use_teams = true`.")
        for name in self.metrics_teams:
            if not re.fullmatch(f"({own_team('')})?{NAME_PATTERN}", name):
                raise BadInputError(
                    f"{name!r} in `metrics_teams` cannot be a team: use letters, digits and . _ @ -"
                )

    def validate(self) -> None:
        self._validate_teams()
        self._validate_page()
        for address in (self.listen, *self.agents, *self.site_addresses()):
            channels.socket_path(address)
        if self.lease < _SHORTEST_LEASE_S:
            raise BadInputError(f"`lease` must be at least {_SHORTEST_LEASE_S}s")
        for pool in self.pools:
            pool.validate()
        for table in (*self.pools, *self.teams):
            require_prices_in(self.currency, table)
        if twice := [name for name, n in Counter(p.name for p in self.pools).items() if n > 1]:
            raise BadInputError(f"more than one pool is named {twice[0]!r}")
        if self.pools and self.tls and not self.pool_ca:
            raise BadInputError(
                "pools need `pool_ca`, to sign their agents' certificates. Make one for that alone "
                "with `trimfleet certs init`."
            )
        if self.pools and self.store and not self.schedulers:
            raise BadInputError(
                "pools on PostgreSQL need `schedulers`: the address of every scheduler of the "
                "site, so that their agents find a new leader"
            )
        beyond = [a for a in self.site_addresses() if not channels.is_local(a)]
        if self.pools and beyond and not (self.tls or self.insecure):
            raise BadInputError(f"pools' agents would reach {beyond[0]} without TLS. Set up [tls].")
