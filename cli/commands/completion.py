"""`trimfleet completion`, with its flags. Every start loads this module."""

import argparse
from typing import Any

from trimfleet.cli.arguments import values
from trimfleet.cli.arguments.common import add_command, add_epilog, every_parser
from trimfleet.cli.exit_status import DONE

_EXAMPLES = """\
examples:
  trimfleet completion bash > ~/.local/share/bash-completion/completions/trimfleet
  trimfleet completion zsh > "${fpath[1]}/_trimfleet"
  trimfleet completion tcsh > ~/.trimfleet.tcsh    and source that in ~/.tcshrc"""


def add_completion(commands: Any, root: argparse.ArgumentParser) -> None:
    command = add_command(commands, "completion", "completion:run", "print a shell's completions")
    command.add_argument("shell", choices=("bash", "zsh", "tcsh"), help="the shell to print for")
    command.set_defaults(root=root)
    add_epilog(command, _EXAMPLES)


def run(args: argparse.Namespace) -> int:
    import shtab  # No other command needs it.

    for command in every_parser(args.root):
        for action in command._actions:
            if action.type is values.path:
                kind = shtab.DIRECTORY if "DIR" in str(action.metavar) else shtab.FILE
                action.complete = kind  # type: ignore[attr-defined]
    print(shtab.complete(args.root, args.shell))
    return DONE
