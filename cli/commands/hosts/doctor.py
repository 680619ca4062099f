"""`trimfleet doctor`. It prints without rich, which an agent's host may lack."""

import argparse
import asyncio

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.doctor import examine
from trimfleet.cli.exit_status import DONE, FAILED
from trimfleet.cli.output.json_lines import print_json
from trimfleet.core.text.config import read_config
from trimfleet.core.text.user_text import printable


def run(args: argparse.Namespace) -> int:
    config = read_config(AgentConfig, args.config, {"state": args.state, "listen": "unix:doctor"})
    findings = asyncio.run(examine(config))
    for found in findings:
        if args.json:
            print_json(found)
            continue
        mark = "ok" if found.ok else "FAILED" if found.required else "no"
        detail = f": {found.detail}" if found.detail else ""
        print(printable(f"{found.area:8}{mark:7}{found.check}{detail}"))
        if found.fix:
            print(f"{'':15}fix: {printable(found.fix)}")
    return FAILED if any(found.required and not found.ok for found in findings) else DONE
