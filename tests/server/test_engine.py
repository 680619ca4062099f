"""The engine in a process, with real models."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from support import ranged_models
from support.native import X, wide_model
from support.ranged_models import normal
from trimfleet.core.errors import (
    BadInputError,
    NotFoundError,
    TrimfleetError,
    UnavailableError,
    UnsuitableHostError,
    WrongStateError,
)
from trimfleet.runtime import load
from trimfleet.server import Engine, OverloadedError, Rules
from trimfleet.server.engine import dispatcher
from trimfleet.server.engine.runs import OneBlock
from trimfleet.server.engine.served import MOST_PENDING

RULES = [
    Rules(block_calls=0),
    Rules(),
    Rules(block_calls=0, lends_cores=False, late_go_last=False),
]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return wide_model(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    return wide_model(tmp_path_factory.mktemp("doubled"), scale=2)


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlp")
    return ranged_models.built(ranged_models.mlp(), folder, batch="1..16", length="1..32")


class Held:
    """Holds all of an engine's cores, with a model of one block that waits to be let go."""

    def __init__(self, engine, folder):
        served = engine.add("holder", folder)
        self.model, self.manifest = served.runnable.model, served.manifest
        self.began, self.gone = threading.Event(), threading.Event()
        served.runnable = OneBlock(self, engine.cores, engine.cores, engine._run_whole)
        self.answer = engine.submit("holder", {"x": X})
        assert self.began.wait(30)

    def run(self, feed):
        self.began.set()
        assert self.gone.wait(30)
        return self.model.run(feed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.gone.set()


@pytest.mark.parametrize("rules", RULES, ids=["adaptive", "layer by layer", "fewest cores"])
def test_requests_from_many_threads_get_their_own_answers(wide, doubled, rules):
    feeds = [{"x": X * scale} for scale in (1, -1, 3)]
    folders = {"tight": wide, "loose": doubled}
    want = {name: [load(f).run(feed)[0] for feed in feeds] for name, f in folders.items()}

    def ask(number):
        name = ("tight", "loose")[number % 2]
        futures = [engine.submit(name, feed) for feed in feeds]
        return all(map(np.array_equal, (f.result(30)[0] for f in futures), want[name]))

    with Engine(rules=rules) as engine, ThreadPoolExecutor(8) as clients:
        engine.add("tight", wide, 2e-4)
        engine.add("loose", doubled, 1)
        assert all(clients.map(ask, range(400)))
        assert [each.pending for each in engine.models.values()] == [0, 0]
    assert engine.activity().blocks >= 1200


def test_the_most_urgent_goes_first(wide):
    with Engine(1) as engine:
        engine.add("loose", wide, 60.8)
        engine.add("tight", wide, 60)
        order = []
        with Held(engine, wide):
            for name in ("loose", "tight"):
                future = engine.submit(name, {"x": X})
                future.add_done_callback(lambda _, name=name: order.append(name))
    assert order == ["tight", "loose"]


def test_bad_requests_are_refused_at_once(wide):
    with Engine() as engine:
        engine.add("m", wide)
        with pytest.raises(NotFoundError, match="The models are: 'm'"):
            engine.submit("n", {"x": X})
        with pytest.raises(BadInputError, match="tuned for 1x16x24x24"):
            engine.submit("m", {"x": X[0]})
        with pytest.raises(BadInputError, match="target"):
            engine.add("m", wide, float("nan"))
        engine.remove("m")
        assert not engine.models
    with pytest.raises(UnavailableError, match="closed"):
        engine.add("m", wide)
    with pytest.raises(BadInputError, match="cores must be"):
        Engine(0)


def test_a_full_queue_refuses_its_own_model_only(wide):
    with Engine() as engine:
        engine.add("full", wide, 60)
        engine.add("other", wide, 60)
        with Held(engine, wide):
            taken = [engine.submit("full", {"x": X}) for _ in range(MOST_PENDING)]
            with pytest.raises(OverloadedError, match="1024 requests are waiting"):
                engine.submit("full", {"x": X})
            taken.append(engine.submit("other", {"x": X}))
            assert taken[0].cancel()
            taken[0] = engine.submit("full", {"x": X})
    assert all(future.result(0) for future in taken)


def test_a_queue_holds_only_so_much_work(wide):
    with Engine(1) as engine:
        served = engine.add("m", wide, 0.03)
        served.costs.of = lambda _, of=served.costs.of: (of(1)[0], 0.04 / of(1)[0].on_one_core_s)
        with Held(engine, wide), pytest.raises(OverloadedError, match=" 8 requests"):
            for _ in range(20):
                engine.submit("m", {"x": X})


def test_a_model_is_replaced_while_it_answers(wide, doubled):
    old, new = (load(folder).run({"x": X})[0] for folder in (wide, doubled))
    with Engine() as engine, ThreadPoolExecutor(1) as other:
        engine.add("m", wide)
        replacing, answers = other.submit(engine.add, "m", doubled), []
        while not replacing.done():
            answers.append(engine.submit("m", {"x": X}).result(30)[0])
        assert np.array_equal(engine.submit("m", {"x": X}).result(30)[0], new)
    assert all(np.array_equal(each, old) or np.array_equal(each, new) for each in answers)


def test_a_model_that_cannot_run_does_not_replace_one_that_can(wide, monkeypatch):
    def fail(*_):
        raise TrimfleetError("no memory")

    with Engine() as engine:
        working = engine.add("m", wide)
        monkeypatch.setattr(engine, "_measure", fail)
        with pytest.raises(TrimfleetError, match="not replace the working model 'm': no memory"):
            engine.add("m", wide)
        assert engine.model("m") is working


def test_waiting_requests_of_one_length_share_a_run(wide, mlp, monkeypatch):
    monkeypatch.setattr("trimfleet.server.engine.batching._WORTHWHILE", 1e9)
    random = np.random.default_rng(0)
    shapes = [(1, 5), (2, 5), (1, 7), (13, 5), (1, 5), (3, 7)]
    feeds = [{"x": random.standard_normal((*shape, 64), np.float32)} for shape in shapes]
    with Engine() as engine:
        assert engine.add("m", mlp, 60).most_rows == 16
        with Held(engine, wide):
            futures = [engine.submit("m", feed) for feed in feeds]
            assert futures[1].cancel()
            abandoned = [engine.submit("m", {"x": normal(1, 9, 64)}) for _ in range(2)]
            assert all(future.cancel() for future in abandoned)
            assert engine.model("m").pending == len(feeds)
        wait(futures, 30)
        assert engine.activity().batched == 4
    del feeds[1], futures[1]
    for feed, future in zip(feeds, futures, strict=True):
        np.testing.assert_allclose(future.result()[0], load(mlp).run(feed)[0], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("float", "y = Softmax <axis = 0> (x)"),
        ("float", "m = ReduceMin <keepdims = 1> (x)  y = Sub(x, m)"),
        ("uint8", "f = Cast <to = 1> (x)  m = ReduceMax <keepdims = 1> (f)  y = Div(f, m)"),
    ],
    ids=["along the batch", "less its least value", "pixels by their largest"],
)
def test_rows_that_affect_each_other_are_never_joined(tmp_path, kind, body):
    text = f'<ir_version: 9, opset_import: ["" : 20]> g ({kind}[n,8] x) => (float[n,8] y)'
    text += f"{{ {body} }}"
    folder = ranged_models.built(onnx.parser.parse_model(text), tmp_path, n="1..8")
    with Engine() as engine:
        assert engine.add("m", folder).most_rows == 0


def test_a_model_with_ranges_takes_each_size_and_refuses_others(mlp):
    with Engine() as engine:
        engine.add("m", mlp)
        for shape in ((1, 1), (16, 32), (3, 9)):
            feed = {"x": normal(*shape, 64)}
            assert np.array_equal(engine.submit("m", feed).result(30)[0], load(mlp).run(feed)[0])
        with pytest.raises(BadInputError, match="length is 33"):
            engine.submit("m", {"x": normal(1, 33, 64)})


def test_a_partitioned_model_is_served_as_one_block(tmp_path):
    model = ranged_models.filtered()
    folder = ranged_models.built(model, tmp_path, partitioned=True, length="1..8")
    with Engine() as engine:
        served = engine.add("m", folder)
        feed = {port.name: normal(*port.shape) for port in served.manifest.inputs}
        before = engine.activity().blocks
        got = engine.submit("m", feed).result(30)
        assert engine.activity().blocks == before + 1 and served.manifest.partitioned
        assert all(map(np.array_equal, got, load(folder).run(feed)))
        with pytest.raises(BadInputError, match="takes the inputs"):
            engine.submit("m", {})


def test_a_closed_engine_leaves_no_thread_or_file(wide):
    def held():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    dispatcher.library(), load(wide)
    before = held()
    with Engine() as engine:
        engine.add("m", wide)
    engine.close()
    del engine
    assert all(np.less_equal(held(), before))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "/absent/cc")
    with pytest.raises(UnsuitableHostError, match="Install a C compiler"):
        dispatcher.compiled(Path("dispatcher.c"))


def test_an_engine_on_an_event_loop_answers_there_and_drains_when_closed(wide):
    async def main():
        threads = []
        with Engine(loop=asyncio.get_running_loop()) as engine:
            with pytest.raises(WrongStateError, match="from another"):
                engine.add("m", wide)
            await asyncio.to_thread(engine.add, "m", wide, 60)
            futures = [engine.submit("m", {"x": X}) for _ in range(20)]
            futures[0].add_done_callback(lambda _: threads.append(threading.current_thread()))
        assert threads == [threading.current_thread()] and all(f.result(0) for f in futures)

    asyncio.run(main())
