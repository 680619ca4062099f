"""`trimfleet serve`."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from trimfleet.cli.exit_status import DONE
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import Tls, read_config
from trimfleet.daemons.systemd import configure_logs
from trimfleet.server.daemon.affinity import keep_to
from trimfleet.server.daemon.config import ModelConfig, ServerConfig
from trimfleet.server.daemon.serving import serve


def _by_name(targets: Sequence[tuple[str, float]]) -> dict[str, float]:
    """The name of the target for all models is empty."""
    found: dict[str, float] = {}
    for name, seconds in targets:
        if found.setdefault(name, seconds) != seconds:
            raise BadInputError(f"--slo is given twice for {repr(name) if name else 'all models'}")
    return found


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """TVM, which some models need, would import torch: that takes seconds, and 200 MB."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        yield
    finally:
        if modules["torch"] is None:
            del modules["torch"]


def run(args: argparse.Namespace) -> int:
    slos, names = _by_name(args.slo), ("listen", "http", "cores", "insecure", "log_level")
    flags = {name: getattr(args, name) for name in names} | {
        "tls": args.tls and Tls.in_folder(args.tls),
        "model": tuple(map(ModelConfig, args.folders)),
        "slo": slos.pop("", None),
    }
    config = read_config(ServerConfig, args.config, flags)
    config.validate()
    models = config.models(slos)
    if config.cores:
        keep_to(config.cores)
    configure_logs(config.log_level)
    with _without_torch():
        asyncio.run(serve(config, models))
    return DONE
