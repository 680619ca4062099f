"""Checks an entry's model, sizes and samples against each other. Needs no scheduler."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimfleet.client.delivery import verifying
from trimfleet.client.onnx_files import model_file
from trimfleet.client.onnx_files.model_file import Answers, ModelFile
from trimfleet.client.sizes.asked import Asked, asked_for
from trimfleet.client.sizes.settling import Settled, settle
from trimfleet.client.submission import exported_ranges
from trimfleet.client.submission.entry import Entry
from trimfleet.client.upload import Upload
from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Job
from trimfleet.core.model import InputShape, Options, Source
from trimfleet.core.range_rules import require_supported, takes_ranges
from trimfleet.core.ranges import Range, Usual, format_sizes

if TYPE_CHECKING:
    from trimfleet.client.submission import calibration


@dataclass(frozen=True)
class Prepared:
    """An entry that is ready to upload: its model is read, and its sizes and samples agree.

    `sample` and `calibration` are the bytes of .npz files, or empty.

    `answers` are a torch source's to the sample; or to a calibration sample, since a quantised
    model is right only for inputs like those.
    """

    entry: Entry
    file: ModelFile
    shapes: tuple[InputShape, ...]
    sample: bytes
    answers: Answers | None = None
    calibration: bytes = b""
    ranges: tuple[Range, ...] = ()
    usual: tuple[Usual, ...] = ()

    @property
    def origin(self) -> Path:
        """The file that the user named. For a .pt2 program, `file` is its conversion to ONNX."""
        return Path(self.entry.model)

    def uploaded(self, send: Callable[[Upload], str]) -> Source:
        model, shards = self.file.uploads()
        sample = send(Upload("the sample inputs", (self.sample,))) if self.sample else ""
        data = send(Upload("the calibration data", (self.calibration,))) if self.calibration else ""
        return Source(
            send(model),
            self.shapes,
            tuple(map(send, shards)),
            sample,
            calibration=data,
            ranges=self.ranges,
            usual=self.usual,
        )

    def check_delivered(self, job: Job, folder: Path) -> None:
        """Raises if the job's model, in `folder`, differs from a torch source."""
        if self.answers:
            verifying.require_match(folder, self.answers, job)


def open_model(path: Path, stack: contextlib.ExitStack) -> ModelFile:
    """What has to be converted lasts as long as `stack`."""
    if path.suffix.lower() != ".pt2":
        return model_file.read(path)
    model_file.require_program(path)
    from trimfleet.client.pytorch import exporting

    return exporting.read_program(path, Path(stack.enter_context(tempfile.TemporaryDirectory())))


def _settled(
    file: ModelFile,
    asked: Asked,
    given: Mapping[str, Any],
    data: "calibration.Data",
    preferred: Mapping[str, int],
) -> Settled:
    """Calibration `data` fixes the sizes that nothing else does."""
    from trimfleet.client.submission import calibration

    sampled = {name: array.shape for name, array in given.items()}
    defaults = {name: array.shape for name, array in file.examples.items()}
    if data:
        found = calibration.shapes_of(data, file.inputs, defaults)
        unranked = {each.name for each in file.inputs if each.sizes is None}
        defaults = {name: shape for name, shape in found.items() if name not in unranked}
        sampled = {name: found[name] for name in unranked.difference(asked.shapes)} | sampled
    return settle(file.inputs, asked, sampled, defaults, preferred)


def _verify_ranges(file: ModelFile, settled: Settled, feed: Mapping[str, Any]) -> None:
    """torch traces a dynamic size as if it were above 1, so its export may be wrong at 1."""
    from trimfleet.client.submission import sample

    exported_ranges.require_exported(file, settled.ranges)
    if file.verify and feed and settled.least != settled.point:
        shapes = settled.at(settled.least)
        try:
            file.verify({name: sample.resized(x, shapes[name]) for name, x in feed.items()})
        except BadInputError as error:
            raise BadInputError(f"at {format_sizes(settled.least)}, {error}") from None


def _prepared(entry: Entry, file: ModelFile, options: Options) -> Prepared:
    # numpy is slow to load, and most commands need none.
    from trimfleet.client.submission import calibration, sample

    own = asked = asked_for(entry.shapes, entry.dims, entry.usual)
    given = {} if entry.inputs is None else sample.matched(sample.read(entry.inputs), file.inputs)
    if not given and takes_ranges(options):
        asked = exported_ranges.if_wanted(file, own, str(entry.model))
    preferred = exported_ranges.example_sizes(file, asked.dims.keys() - own.dims.keys())
    data = {} if entry.calibration is None else calibration.read(entry.calibration, file.inputs)
    settled = _settled(file, asked, given, data, preferred)
    require_supported(settled.ranges, options)
    samples = calibration.samples_of(data, settled) if data else []
    typical = calibration.nearest(samples, settled) if samples else {}
    if typical and settled.ranges and not given:
        settled = _settled(file, asked, typical, data, preferred)
    given = given or typical
    given = given or {n: sample.resized(a, settled.shapes[n]) for n, a in file.examples.items()}
    if settled.ranges:
        _verify_ranges(file, settled, given)
    answers = file.verify(typical or given) if file.verify else None
    chosen = sorted(each.name for each in file.inputs if settled.ranges or not each.is_fixed)
    shapes = tuple(InputShape(name, settled.shapes[name]) for name in chosen)
    one = sample.packed(given) if given else b""
    many = calibration.packed(samples) if samples else b""
    return Prepared(entry, file, shapes, one, answers, many, settled.ranges, settled.usual)


def prepare(entry: Entry, file: ModelFile, options: Options | None = None) -> Prepared:
    """`options` say whether the model can have ranges."""
    try:
        return _prepared(entry, file, options or Options())
    except BadInputError as error:
        raise BadInputError(f"{entry.model}: {error}") from None
