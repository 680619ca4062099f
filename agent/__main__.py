"""An embedded agent: `python -m trimfleet.agent ADDRESS STATE [CONFIG]`."""

import gc
import sys
from pathlib import Path

from msgspec.structs import replace

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.daemon import serve
from trimfleet.core.text.config import read_config
from trimfleet.daemons.lifecycle import run_embedded
from trimfleet.daemons.web import OFF


async def main(address: str, state: str, file: str = "") -> None:
    config = read_config(
        AgentConfig, Path(file) if file else None, {"listen": address, "state": Path(state)}
    )
    # The host's own agent config can be reused: only the command that started this one is served.
    await serve(
        replace(config, tls=None, schedulers=(), leave_when_idle=None, metrics=OFF), embedded=True
    )


gc.freeze()  # No later collection, nor the one at exit, need walk what the imports made.
run_embedded(main(*sys.argv[1:]))
