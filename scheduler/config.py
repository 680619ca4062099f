"""A scheduler's settings. `make reference` copies the keys' docstrings to docs/config.md."""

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
    """The addresses of agents to dial, beside those that register."""
    wait_for_agent: Seconds = Seconds(3600)
    """How long a job waits with no suitable agent before it fails."""
    calibrate_every: Seconds = Seconds(30)
    """How often a working device's speed is checked. See docs/fleet.md#dispatch."""
    max_jobs_per_user: Annotated[int, Meta(ge=1)] = 500
    """The most jobs that one user may have running."""
    retrain_every: Annotated[int, Meta(ge=0)] = 500
    """The new trials after which the network is retrained, or 0 for never. See
    docs/search.md#versions."""
    http: str = ""
    """The address of the live page and the metrics, or `off`. See docs/monitoring.md. Default:
    `127.0.0.1:7480`."""
    expose_http: bool = False
    """Whether that address may be beyond loopback without a login."""
    http_login: bool | None = None
    """Whether the page is served over HTTPS, with certificates as its login. See
    docs/monitoring.md#logging-in. Default: as `use_teams`."""
    metrics_teams: tuple[str, ...] = ()
    """With teams, those whose users may read `/metrics`, besides admins."""
    store: str = ""
    """PostgreSQL's URL, as libpq takes it. Keep the password in `~/.pgpass` or `PGPASSWORD`, since
    the flag `--store` shows in `ps`. See docs/site.md. Default: SQLite, in `state`."""
    blobs: Path | None = None
    """The folder for models and results. `store` needs one that every scheduler reaches. Default:
    in `state`."""
    lease: Seconds = Seconds(8)
    """How long a standby waits for a silent leader."""
    schedulers: tuple[str, ...] = ()
    """The addresses that pools' agents register with. On PostgreSQL, list every scheduler. Default:
    its own."""
    pools: tuple[Pool, ...] = ()
    """A `[[pools]]` table for each kind of Slurm allocation. See docs/config.md#a-pool."""
    pool_ca: Path | None = None
    """The CA that signs pools' agents. Pools need it with TLS."""
    usual_deadline: Seconds = Seconds(600)
    """The deadline that pools assume for a job without `--deadline`."""
    ask_slurm_every: Seconds = Seconds(10)
    """How often it looks at Slurm's queue, and plans again."""
    keep_jobs: Age | None = None
    """How long after its end a job is deleted, such as `"90d"`. See docs/site.md#deleting-jobs.
    Default: jobs stay."""
    keep_audit: Seconds = Seconds(730 * 86_400)
    """The age at which entries of the audit log are deleted."""
    use_teams: bool = False
    """Whether users see only their own team's jobs. It needs `[tls]`, and is `true` in the shipped
    file. See docs/teams.md."""
    teams: tuple[Team, ...] = ()
    """A `[[teams]]` table for each team that has settings. See docs/config.md#a-team."""
    currency: Currency = Currency(DEFAULT_CURRENCY)
    """The ISO code of all prices and money. See docs/energy.md#money."""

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
