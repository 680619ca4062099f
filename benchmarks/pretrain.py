"""`python -m benchmarks.pretrain FILE` makes the filter that ships, as any site would its own."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import subspaces
from benchmarks.paths import RECORDED_DIR, TRIMFLEET
from benchmarks.replayed_search import records_of
from trimfleet.scheduler.data.records import Record, to_lines


def training_records() -> list[Record]:
    names = (path.name.removesuffix(".json.xz") for path in sorted(RECORDED_DIR.glob("training-*")))
    return [record for name in names for record in records_of(subspaces.read(name))]


def pretrain(out: Path, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (records := Path(folder, "records.jsonl")).write_bytes(to_lines(training_records()))
        for step in (
            ("records", "import", str(records)),
            ("filter", "train", "--fresh", *flags),
            ("filter", "export", str(out), *flags),
        ):
            command = [TRIMFLEET, *step, "--state", folder, "--scheduler", ""]
            subprocess.run(command, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    pretrain(Path(sys.argv[1]))
