import contextlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support import models
from trimfleet.cli.commands.tuning.job_file import read_job_file
from trimfleet.cli.commands.tuning.submission import read_submission
from trimfleet.cli.parser import parser
from trimfleet.client.submission.entry import options_for
from trimfleet.core.budget import Budget
from trimfleet.core.errors import BadInputError

CLEAN = """version = 1
[budget]
time = "90s"
trials = 40
energy = "2kJ"

[[model]]
path = "mes modèles/réseau 1.onnx"
dims = { batch = 2 }
goal = "12ms"
inferences = 1e6
priority = 2
labels = { rack = 7, room = "a" }
require_speedup = 1.5
exclude_sketches = ["winograd"]

[[model]]
path = "mes modèles/réseau 1.onnx"
name = "../b/c"
shapes = { x = "4x3x16x16" }
"""


def by_title(submission):
    """The shared settings, and all that the submission has on each model."""
    models = {
        title: SimpleNamespace(
            model=model, folder=folder, require_speedup=submission.required_speedups[title]
        )
        for model, (title, folder) in zip(
            submission.models, submission.folders.items(), strict=True
        )
    }
    return SimpleNamespace(models=models, **submission.settings)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "mes modèles").mkdir()
    models.tiny_cnn(tmp_path / "mes modèles/réseau 1.onnx", batch="batch")

    def make(data, *flags):
        (path := tmp_path / "jobs.toml").write_bytes(data.encode() if type(data) is str else data)
        args = parser().parse_args(["tune", str(path), *flags, "--out=o"])
        with contextlib.ExitStack() as stack:
            return by_title(read_submission(args, stack))

    return make


def test_each_model_has_its_own_settings_and_a_safe_folder(read):
    made = read(CLEAN)
    assert made.budget == Budget(time_s=90, trials=40, energy_j=2000)
    first, second = made.models["réseau 1"], made.models["../b/c"]
    assert (first.folder, second.folder) == ("réseau 1", "_._b_c")
    assert [each.model.shapes[0].sizes[0] for each in (first, second)] == [2, 4]
    entry = first.model.entry
    assert (entry.goal_ms, entry.inferences, entry.priority) == (12, 10**6, 2)
    assert entry.labels == {"rack": "7", "room": "a"}
    assert (entry.exclude_sketches, second.model.entry.exclude_sketches) == (("winograd",), ())
    assert (first.require_speedup, second.require_speedup) == (1.5, None)


def test_flags_take_the_place_of_the_files_values(read):
    flags = "--trials=0 --goal=3ms --priority=1 --label=rack=8 --dim=batch=4 --require-speedup=2x"
    made = read(CLEAN, *flags.split())
    assert made.budget == Budget(time_s=90, trials=0, goal_ms=3, energy_j=2000)
    first = made.models["réseau 1"]
    entry = first.model.entry
    assert (entry.goal_ms, entry.priority, entry.labels["rack"]) == (None, 1, "8")
    assert (first.model.shapes[0].sizes[0], first.require_speedup) == (4, 2)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("90s", "1 Minute 30 SEC").replace("2kJ", "2\N{NO-BREAK SPACE}KJ"),
        CLEAN.replace('"4x3x16x16"', "[4, 3, 16, 16]").replace("1e6", '"1,000,000"'),
        CLEAN.replace("version = 1", 'version = "1"').replace("= 40", '= "40"'),
        CLEAN.replace("4x3x16x16", "4 X 3 × 16x16").replace("1.5", '"1.5x"'),
    ],
)
def test_a_file_as_people_save_it(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("dims", "dim", r"unknown key `dim` - at `model\[0\]`. Did you mean `dims`"),
        ("time", "Time", "Did you mean `time`"),
        ("[[model]]", "[[models]]", "Did you mean `model`"),
        ("version = 1", "version = 2", "`version`"),
        ('"90s"', "90", "a duration with a unit.*`budget.time`"),
        ('"90s"', "90s", "line 3.*need quotes"),
        (" 40", "\N{NO-BREAK SPACE}40", "line 4.*no-break"),
        ('"90s"', "“90s”", "plain quotes"),
        ("mes modèles/", "C:\\models\\", "line 8.*forward slashes"),
        ("mes modèles/", "mes modèles\\", "Windows path.*forward slashes"),
        ("mes modèles/", "mes modèles\\\\", "Windows path.*forward slashes"),
        ("{ x =", "{ x.1 =", "Quote a key with a dot"),
        ("{ x =", "{ y =", r"names 'y', but the inputs are \['x'\]"),
        ("../b/c", "réseau 1", "more than one model is named 'réseau 1'.*`name`"),
        ("priority = 2", 'name = "_._b_c"', "would go to the folder '_._b_c'"),
        ("batch = 2", "batch = 0", r"`model\[0\].dims"),
        (CLEAN, "", "lists no model"),
        (CLEAN, '[model]\npath = "a"', r"\[\[model\]\]"),
    ],
)
def test_what_is_wrong_is_named(read, old, new, said):
    with pytest.raises(BadInputError, match=said):
        read(CLEAN.replace(old, new))


def test_of_several_models_each_takes_its_own_arrays(read, tmp_path):
    models.save(tmp_path / "other.onnx", "g (float[2] z) => (float[2] y) { y = Relu(z) }")
    text = '[[model]]\npath = "other.onnx"\n[[model]]\npath = "mes modèles/réseau 1.onnx"'
    np.savez(path := tmp_path / "s.npz", x=np.ones((5, 3, 16, 16)))
    other, sampled = (each.model for each in read(text, f"--inputs={path}").models.values())
    assert (other.sample, sampled.shapes[0].sizes[0]) == (b"", 5)
    assert read(f'{text}\ninputs = "s.npz"').models["réseau 1"].model.sample == sampled.sample
    np.savez(path, x=np.ones((5, 3, 16, 16)), zz=np.ones(2))
    with pytest.raises(BadInputError, match=r"\['zz'\], but no model"):
        read(text, f"--inputs={path}")


def test_the_example_is_valid(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[2] / "examples/jobs.toml", tmp_path))
    jobs = read_job_file(path)
    assert (jobs.budget.time, jobs.model[0].path) == (1200, tmp_path / "models/resnet50.onnx")


NARROWED = """[[model]]
path = "mes modèles/réseau 1.onnx"
precision = "INT8"
calibration = "mes modèles/data.npz"
max_error = "5 %"

[[model]]
path = "mes modèles/réseau 1.onnx"
name = "plain"
dims = { batch = 1 }
"""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [("int8", 0.05, True), ("own", 0.02, False)]),
        ("--max-error=0.01", [("int8", 0.01, True), ("own", 0.02, False)]),
        ("--calibration={}", [("int8", 0.05, True), ("own", 0.02, False)]),
        ("--precision=auto --calibration={}", [("auto", 0.05, True), ("auto", 0.02, True)]),
        ("--precision=bf16", [("bfloat16", 0.05, True), ("bfloat16", 0.02, False)]),
        ("--precision=float32 --dim=batch=1", [("float32", 0.02, False)] * 2),
    ],
)
def test_precision_is_by_model_and_flags_take_its_place(read, tmp_path, flags, expected):
    samples = np.random.default_rng(0).random((4, 3, 16, 16))
    np.savez(data := tmp_path / "mes modèles/data.npz", x=samples)
    made = read(NARROWED, *(flag.format(data) for flag in flags.split()))
    found = [(options_for(e.model.entry, made.options), e.model) for e in made.models.values()]
    assert [(o.precision, o.max_error, bool(m.calibration)) for o, m in found] == expected


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        ('precision = "fp16"', "", (True, "own", 0.02)),
        ("", "--precision=float16 --reduced-precision", (True, "own", 0.02)),
        ("", "--reduced-precision --space=metaschedule", (True, "own", 0.02)),
        ('precision = "float32"', "--reduced-precision --max-error=1%", (True, "own", 0.01)),
        ('precision = "bfloat16"\nmax_error = 0.1', "--precision=tf32", (False, "tf32", 0.1)),
    ],
)
def test_a_gpus_precision_is_sent_under_one_name(read, keys, flags, expected):
    table = f'[[model]]\npath = "mes modèles/réseau 1.onnx"\n{keys}'
    made = read(table, "--target=cuda", "--dim=batch=1", *flags.split())
    options = options_for(made.models["réseau 1"].model.entry, made.options)
    assert (options.reduced_precision, options.precision, options.max_error) == expected


@pytest.mark.parametrize(
    ("keys", "flags", "said"),
    [
        ("", "--precision=int8", "réseau 1: --precision int8 needs real inputs.*--calibration"),
        ("", "--max-error=0.02", "--max-error is for --precision int8, bfloat16 or auto"),
        ("", "--precision=float32 --calibration=a.npz", "--calibration is for --precision"),
        ("", "--precision=auto --target=cuda", "auto is for --target cpu"),
        ("", "--precision=bfloat16 --space=metaschedule", "Drop --space metaschedule"),
        ("", "--precision=int8 --target=cuda", "On a GPU, use --precision tf32, float16 or"),
        ("", "--precision=tf32", "tf32 is for tensor cores. Add --target cuda"),
        ("", "--reduced-precision", "--reduced-precision is for tensor cores"),
        ("", "--target=cuda --reduced-precision --precision=float32", "contradicts"),
        ("", "--target=cuda --precision=tf32 --calibration=a.npz", "--calibration is for --target"),
        ("", "--target=cuda --max-error=0.1", "--max-error is for --precision tf32"),
        ("", "--target=cuda --precision=float16 --space=metaschedule", "Drop --space"),
        ('precision = "bf16"', "--target=cuda:sm_75", "needs sm_80.*Use --precision float16"),
        ("max_error = 0.1", "", "--max-error is for --precision"),
        ('precision = "int4"', "", "'int4' is not a precision.*model\\[0\\].precision"),
        ('precision = "auto"\nmax_error = nan', "", "not a share above zero"),
        ('precision = "auto"\nmax_error = "0,02"', "", "such as 0.02 or 2%"),
    ],
)
def test_a_precision_that_makes_no_sense_is_refused_with_the_way_out(read, keys, flags, said):
    with pytest.raises(BadInputError, match=said):
        read(f'[[model]]\npath = "mes modèles/réseau 1.onnx"\n{keys}', *flags.split())


RANGED = CLEAN.replace("batch = 2 }", 'batch = "1..8" }\nusual = ["batch=2:5", "batch=8"]')


def test_ranges_and_usual_sizes_in_the_file_and_in_flags(read):
    def found(text, *flags):
        models = (each.model for each in read(text, *flags).models.values())
        return [
            ([r.high for r in m.ranges], [(u.sizes, u.weight) for u in m.usual]) for m in models
        ]

    both = RANGED.replace('"4x3x16x16"', '["2..4", 3, 16, 16]')
    assert found(both) == [([8], [({"batch": 2}, 5), ({"batch": 8}, 1)]), ([4], [])]
    assert found(both, "--usual=batch=3") == [([high], [({"batch": 3}, 1)]) for high in (8, 4)]
    assert found(RANGED.replace('"1..8"', "[1, 8]")) == found(RANGED)
    for typed, said in (('"1-8"', "such as 1..256"), ('"8..1"', "reversed"), ("1..8", "quotes")):
        with pytest.raises(BadInputError, match=said):
            read(RANGED.replace('"1..8"', typed))
    with pytest.raises(BadInputError, match="--usual names 'n'"):
        read(both, "--usual=n=3")
