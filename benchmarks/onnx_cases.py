"""ONNX's node tests as models that a user might bring, and our verdict on one."""

import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.harness import drop_in_session, session_of
from benchmarks.paths import RESULTS_DIR
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.errors import BadInputError, TrimfleetError, brief
from trimfleet.core.model import EVERY_NODE, InputShape, LeftOut
from trimfleet.runtime import load
from trimfleet.runtime.tensors import Array

# Inputs that exporters write as constants, by their names in the operators' schemas.
_SHAPE_LIKE = {
    *("shape", "output_shape", "image_shape", "block_shape", "size", "sizes", "scales", "roi"),
    *("axes", "axis", "pads", "starts", "ends", "steps", "split", "repeats", "k", "K", "depth"),
    *("start", "limit", "delta", "dft_length", "frame_step", "frame_length"),
    *("max_output_boxes_per_class", "iou_threshold", "score_threshold", "ratio", "training_mode"),
}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: bytes
    feed: dict[str, Array]
    expected: list[Array]
    rtol: float
    atol: float


def _shape_like(node: onnx.NodeProto, opset: int) -> set[str]:
    if node.op_type == "ConstantOfShape":
        return set(node.input)
    if node.domain:
        return set()
    formal = onnx.defs.get_schema(node.op_type, opset).inputs
    return {name for name, its in zip(node.input, formal, strict=False) if its.name in _SHAPE_LIKE}


def _case(test: Any) -> Case:
    graph, ((inputs, expected), *_) = test.model.graph, test.data_sets
    opset = next((each.version for each in test.model.opset_import if not each.domain), 1)
    feed = {port.name: np.asarray(x) for port, x in zip(graph.input, inputs, strict=True)}
    fixed = {name for node in graph.node for name in _shape_like(node, opset)}
    for name in sorted(fixed & feed.keys()):
        graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    operator, model = graph.node[-1].op_type, test.model.SerializeToString()
    return Case(
        test.name, operator, model, feed, [*map(np.asarray, expected)], test.rtol, test.atol
    )


def _is_plain(test: Any) -> bool:
    values = (value for part in test.data_sets[0] for value in part)
    return all(isinstance(v, np.ndarray | np.generic) and v.dtype.kind in "fiub" for v in values)


def all_cases() -> list[Case]:
    """Kept in a file, since ONNX takes seconds to compute them."""
    path = RESULTS_DIR / f"onnx-{onnx.__version__}-cases.pickle"
    if not path.exists() or path.stat().st_mtime < Path(__file__).stat().st_mtime:
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            tests = [t for t in collect_testcases() if "_expanded" not in t.name and _is_plain(t)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(list(map(_case, tests))))
    cases: list[Case] = pickle.loads(path.read_bytes())
    return cases


def _lowered(case: Case, target: Target, folder: Path, left_out: LeftOut | None) -> Lowered:
    path, shapes = folder / "model.onnx", [InputShape(n, x.shape) for n, x in case.feed.items()]
    path.write_bytes(case.model)
    try:
        lower(path, shapes, target, folder, left_out=left_out)
    except BadInputError as error:
        if "--inputs" not in str(error):
            raise
        arrays: dict[str, Any] = case.feed
        np.savez(folder / "given.npz", **arrays)
        lower(path, shapes, target, folder, sample=folder / "given.npz", left_out=left_out)
    return Lowered.read(folder)


def _difference(case: Case, outputs: list[Array]) -> str:
    for got, want in zip(outputs, case.expected, strict=True):
        try:
            np.testing.assert_allclose(got, want, case.rtol, case.atol, strict=True)
            if want.dtype.kind != "f":
                np.testing.assert_array_equal(got, want)
        except AssertionError as error:
            return brief(error)
    return ""


def _delivered(
    case: Case, target: Target, folder: Path, left_out: LeftOut | None
) -> tuple[Lowered, Path]:
    """By the steps of `trimfleet tune --trials 0`, but with no comparison: every region is kept."""
    (out := folder / "out").mkdir(parents=True)
    lowered = _lowered(case, target, folder, left_out)
    chosen = {key: space_of(each, target).starts[0] for key, each in lowered.workloads.items()}
    for key, workload in lowered.workloads.items():
        build_kernel(workload, chosen[key], target, out / f"{key}.o")
    linker = Linker(lowered, folder, out, target, "bench", folder / "model.onnx")
    linker.link(chosen, [out / f"{key}.o" for key in chosen], out)
    linker.complete(chosen, out)
    return lowered, out


def _alone(case: Case, target: Target, folder: Path) -> tuple[str, str]:
    """With no node left to ONNX Runtime. Its model.onnx must be right too."""
    try:
        lowered, out = _delivered(case, target, folder, None)
    except BadInputError as error:
        return "refused", str(error)
    model = load(out, threads=1, onnx_runtime=False)
    try:
        lowered.check(folder / "model.onnx", folder).every_sample(model.run)
    except MismatchError as error:
        return "caught", str(error)
    difference = _difference(case, model.run(case.feed))
    if lowered.plan and not difference:
        difference = _difference(case, drop_in_session(out, 1).run(None, case.feed))
    return "silently_wrong" if difference else "right", difference


def _passes_in_onnx_runtime(case: Case, folder: Path) -> bool:
    (folder / "source.onnx").write_bytes(case.model)
    try:
        return not _difference(case, session_of(folder / "source.onnx", 1).run(None, case.feed))
    except Exception:  # Its errors share no base.
        return False


def judge(case: Case, target: Target, folder: Path) -> tuple[str, str, bool]:
    """The verdict, why we do not get it right alone, and whether ONNX Runtime passes the test."""
    verdict, reason = _alone(case, target, folder / "alone")
    passes = _passes_in_onnx_runtime(case, folder)
    if verdict not in ("refused", "caught"):
        return verdict, reason, passes
    left_out = LeftOut(wrong_nodes=(EVERY_NODE,)) if verdict == "caught" else LeftOut()
    try:
        _, out = _delivered(case, target, folder / "helped", left_out)
    except BadInputError:
        return verdict, reason, passes
    try:
        difference = _difference(case, load(out, threads=1).run(case.feed))
    except TrimfleetError as error:
        difference = str(error)
    if not difference:
        return "helped", reason, passes
    return ("silently_wrong", difference, passes) if passes else ("as_its_peer", reason, passes)
