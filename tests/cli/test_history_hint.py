import pytest

from trimfleet.cli.commands.history.run import _reproducing
from trimfleet.cli.parser import parser


@pytest.mark.parametrize("flags", ["", "--state here", "--scheduler 127.0.0.1:7410 --tls certs"])
def test_the_command_that_trials_suggests_reaches_the_same_scheduler(flags, monkeypatch):
    for variable in ("TRIMFLEET_SCHEDULER", "TRIMFLEET_TLS"):
        monkeypatch.delenv(variable, raising=False)
    args = parser().parse_args(["trials", "tiny", *flags.split()])
    assert _reproducing(args, 7) == f"trimfleet reproduce tiny 7 {flags}".strip()
