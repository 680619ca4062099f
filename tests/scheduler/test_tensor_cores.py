"""A GPU's precision: its two names, its error bound, and devices or agents that lack it."""

import math
from types import SimpleNamespace

import pytest

from trimfleet.core.device import absent_gpu
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.job import Job, Submission
from trimfleet.core.model import Analysis, Evaluation, Options, Source
from trimfleet.core.precision import Accuracy, Precision
from trimfleet.core.precision_rules import require_precision_heeded
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.data.timing import family_of
from trimfleet.scheduler.jobs import submissions
from trimfleet.scheduler.jobs.tuning import tensor_cores


def on_gpu(precision="own", **options):
    return Options("cuda", precision=Precision(precision), **options)


def spec_of(options):
    return TuneSpec(Source("m"), options=options)


def test_either_name_of_float16_is_the_job_that_the_first_release_stored():
    paused = Job("id", "m", spec_of(on_gpu(reduced_precision=True)))

    def is_that_job(options):
        return submissions.is_repeat(Submission("r", name="m", tune=spec_of(options)), [paused])

    assert is_that_job(on_gpu("float16")) and is_that_job(on_gpu(reduced_precision=True))
    assert not is_that_job(on_gpu("bfloat16")) and not is_that_job(on_gpu())


def test_each_type_has_its_own_timings():
    every = [on_gpu(name) for name in ("own", "tf32", "bfloat16", "float16")]
    families = [family_of(spec_of(each), "c") for each in (*every, on_gpu(reduced_precision=True))]
    assert len(set(families)) == 4 and families[-1] == families[-2]


@pytest.mark.parametrize(
    ("options", "found", "said"),
    [
        (on_gpu("bfloat16"), Accuracy(0.019, 1), ""),
        (on_gpu("bfloat16", max_error=0.05), Accuracy(0.04, 1), ""),
        (
            on_gpu("bfloat16"),
            Accuracy(0.04, 1, within_tolerance=True),
            "Use --precision tf32 or float16; --max-error 0.04",
        ),
        (on_gpu("tf32"), Accuracy(0.04, 1, generated=True), "random numbers"),
        (on_gpu(reduced_precision=True), Accuracy(0.04, 1, within_tolerance=True), ""),
        (on_gpu(), Accuracy(0.04, 1, within_tolerance=True), ""),
        (on_gpu(), Accuracy(0.04, 1), "float32; --precision float16 --max-error"),
        (
            on_gpu("float16", max_error=0.03),
            Accuracy(0.04, 1, within_tolerance=True),
            "above the bound of 3%",
        ),
        (on_gpu("tf32"), Accuracy(math.inf, 1), "100% or more"),
        (Options(precision=Precision.BFLOAT16), Accuracy(0.5, 1), ""),
    ],
)
def test_a_model_that_misses_the_bound_is_refused_with_the_way_out(options, found, said):
    refusal = tensor_cores.refusal(Evaluation(accuracy=found), options)
    assert said in refusal and bool(refusal) == bool(said)


def test_an_older_agent_may_only_be_asked_what_it_knows():
    def analysis(sketch, precision=Precision.OWN):
        space = SimpleNamespace(sketches=[SimpleNamespace(name=sketch)])
        return Analysis((SimpleNamespace(space=space),), 0, precision=precision)

    for options in (on_gpu(), on_gpu(reduced_precision=True), on_gpu("float32")):
        require_precision_heeded(options, analysis("gpu_tiled"), "it")
    bounded = on_gpu(reduced_precision=True, max_error=0.01)
    for options in (on_gpu("bfloat16"), on_gpu("float32"), bounded):
        require_precision_heeded(options, analysis("gpu_tensor", options.asked_precision), "it")
        with pytest.raises(UnsuitableHostError, match="it is too old for --.* on a GPU"):
            require_precision_heeded(options, analysis("gpu_tensor"), "it")


@pytest.mark.parametrize(("precision", "archs"), [("tf32", 1), ("float16", 2)])
def test_every_class_leaves_out_the_gpus_that_lack_the_type(precision, archs, monkeypatch):
    monkeypatch.setattr(submissions.sketches, "require_known", lambda *_: None)

    def link(arch):
        device = SimpleNamespace(gpu=absent_gpu(arch), device_class=lambda: arch)
        return SimpleNamespace(device=device)

    links = {arch: link(arch) for arch in ("sm_90", "sm_75")}
    fleet = SimpleNamespace(
        links=links, classes=lambda *_: list(links), require_meter=lambda *_: None, currency="USD"
    )
    asked = Submission("r", name="m", tune=spec_of(on_gpu(precision)), every_class=True)
    wanted = submissions.wanted_jobs(asked, fleet)
    assert [each.selector.device_class for each in wanted] == list(links)[:archs]
