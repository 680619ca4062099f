"""What a pool's agent is told, with a certificate that serves only its own allocation."""

from trimfleet.daemons.slurm_order import Order
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.pool import Pool
from trimfleet.transport.identity import Identity, Role

_PREFIX = "pool."


def allocation_of(who: Identity) -> str | None:
    ours = who.role is Role.AGENT and who.name.startswith(_PREFIX)
    return who.name.removeprefix(_PREFIX) if ours else None


def host_of(allocation: str) -> str:
    """The host name in a pool agent's certificate.

    Slurm picks the node, so the certificate names the allocation in place of a host.
    """
    return f"{allocation}.pool.invalid"


class Orders:
    """Writes the `Order` for each agent that a pool starts."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config, self.authority = config, None
        if config.tls and config.pool_ca:
            from trimfleet.transport.authority import Authority  # Not loaded without TLS.

            self.authority = Authority(config.pool_ca)

    def _pems(self, pool: Pool, allocation: str) -> dict[str, str]:
        if not (self.authority and self._config.tls):
            return {}
        who = Identity(Role.AGENT, _PREFIX + allocation)
        days = (pool.queue_time + pool.time) / 86_400
        cert, key = self.authority.mint(who, host_of(allocation), days)
        pems = {"ca.pem": self._config.tls.ca.read_bytes(), "cert.pem": cert, "key.pem": key}
        return {name: pem.decode(errors="replace") for name, pem in pems.items()}

    def write(self, pool: Pool, allocation: str) -> Order:
        return Order(
            allocation=allocation,
            name=f"{pool.name}-{allocation[:6]}",
            schedulers=self._config.site_addresses(),
            labels=pool.all_labels,
            idle_s=float(pool.idle),
            revocable=pool.revocable,
            gpus=pool.has_gpus,
            price_per_hour=float(pool.price_per_hour),
            pems=self._pems(pool, allocation),
            config=pool.agent_config,
        )
