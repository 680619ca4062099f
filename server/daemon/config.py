"""The server's settings, and the models that they name."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import Bytes, Cores, ListenerConfig, Seconds, Section
from trimfleet.daemons.web import OFF
from trimfleet.server.engine.policy import Rules
from trimfleet.transport import channels


class ModelConfig(Section, frozen=True):
    """A model to serve."""

    folder: Path
    """The folder that `trimfleet tune` wrote."""
    name: str = ""
    """What clients call it. Default: its folder's name."""
    slo: Seconds | None = None
    """Its latency target. Default: the server's."""


class ServerConfig(ListenerConfig, frozen=True):
    """The settings of `trimfleet serve`. `make reference` copies them to docs/config.md."""

    listen: str = "127.0.0.1:8001"
    """The address for gRPC: `HOST:PORT`, `unix:PATH` or `off`."""
    http: str = "127.0.0.1:8000"
    """The address for REST and the metrics, likewise."""
    model: tuple[ModelConfig, ...] = ()
    """A `[[model]]` table for each model to serve. See docs/config.md#a-served-model."""
    slo: Seconds | None = None
    """The latency target of models that have none of their own. It counts from a request's arrival.
    Default: ten times a model's latency, and at least 100 ms."""
    cores: Cores | None = None
    """The cores to run on, by number, as `"0-3,8"`. `"2"` is one core. Default: all."""
    block_calls: int = Rules.block_calls
    """The kernel calls in a block. 0 adapts that to the load, which may gain on many cores. See
    docs/engine.md#blocks."""
    max_request: Bytes = Bytes(64 * 2**20)
    """The largest request, also once it is decompressed."""
    max_in_flight: Bytes = Bytes(2**30)
    """The bytes that all requests may hold together."""

    def validate(self) -> None:
        addresses = [address for address in (self.listen, self.http) if address != OFF]
        if not addresses:
            raise BadInputError("--listen and --http are both off. Give one of them an address.")
        if self.listen == self.http:
            raise BadInputError(f"--listen and --http are both {self.http}. Give each its own.")
        for address in addresses:
            channels.socket_path(address)
            if not (self.tls or self.insecure):
                channels.require_local(address, "run the models")
        if not self.model:
            raise BadInputError(
                "there is no model to serve. Give the folder that `trimfleet tune --out` wrote, or "
                "a [[model]] in --config."
            )

    def models(self, slos: Mapping[str, float]) -> list[ModelConfig]:
        """Each model with its name and its target filled in. `slos` replace some, by name."""
        found: dict[str, ModelConfig] = {}
        for each in self.model:
            # Links are not followed: the name stays when one is pointed at another folder.
            last_part = os.path.basename(os.path.abspath(each.folder))
            name = each.name or os.fsencode(last_part).decode(errors="replace")
            if not name:
                raise BadInputError(
                    f"a model cannot be named after {each.folder}. Give it a `name` in --config, "
                    "or serve a symbolic link to it."
                )
            if name in found:
                raise BadInputError(
                    f"{found[name].folder} and {each.folder} would both be named {name!r}. Give "
                    "one of them a `name` in --config, or serve a symbolic link with another name."
                )
            slo = slos.get(name) or each.slo or self.slo
            found[name] = replace(each, folder=each.folder.absolute(), name=name, slo=slo)
        if unknown := slos.keys() - found.keys():
            raise BadInputError(
                f"--slo names {min(unknown)!r}, but the models are: {', '.join(map(repr, found))}"
            )
        return list(found.values())
