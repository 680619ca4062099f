"""An embedded scheduler: `python -m trimfleet.scheduler ADDRESS STATE AGENT CURRENCY`."""

import gc
import sys
from pathlib import Path

from trimfleet.core.text.config import Currency
from trimfleet.daemons.lifecycle import run_embedded
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.daemon import serve

gc.freeze()  # No later collection, nor the one at exit, need walk what the imports made.
config = SchedulerConfig(
    listen=sys.argv[1],
    state=Path(sys.argv[2]),
    agents=(sys.argv[3],),
    currency=Currency(sys.argv[4]),
)
run_embedded(serve(config, embedded=True))
