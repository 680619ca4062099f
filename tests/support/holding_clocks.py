"""Does with a device's clocks what an agent does: `FOLDER cpu|gpu CLOCKS`.

It prints the controls, sets the clocks, and holds them until it reads a line, which it may raise.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from trimfleet.agent.clocks.clocks import Clocks
from trimfleet.agent.config import AgentConfig
from trimfleet.core.device import Cpu, Device, absent_gpu


async def main(folder, kind, wanted):
    config = AgentConfig(allow_clocks=True, cpufreq=Path(folder, "cpufreq"))
    name, gpu = (
        (f"GPU-{Path(folder).name}", absent_gpu("sm_90")) if kind == "gpu" else ("cpu0", None)
    )
    device = Device(name, Cpu("", "", 0, 0, 0), (min(os.sched_getaffinity(0)),), 1, "", gpu)
    clocks = Clocks(config, device, Path(folder, "agent"), lambda why: print(repr(why), flush=True))
    controls, left_out = await clocks.controls()
    print(json.dumps({control.name: control.values for control in controls} | left_out), flush=True)
    async with clocks.set_to(json.loads(wanted)):
        print("set", flush=True)
        if (await asyncio.to_thread(sys.stdin.readline)).strip():
            raise RuntimeError("the measurement failed")


asyncio.run(main(*sys.argv[1:]))
