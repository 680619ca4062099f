"""The peer: TVM's MetaSchedule. `python -m benchmarks.metaschedule MODEL TRIALS` records a run.

It runs as TVM's `static_shape_tuning_pipeline` does with `cpu_weight_prepack`: the search chooses
each weight's layout, and the weights are rewritten when the model is compiled.

Two repairs favour the peer. It gets every core, where TVM's default is half. And its builders skip
the import of all tensor intrinsics, which outlasts their timeout on a small host; the one such
import in its main process is not charged to it.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.cost_meter import metered
from benchmarks.paths import RECORDED_DIR, RESULTS_DIR, model_path

THREADS = len(os.sched_getaffinity(0))
_WORKLOADS, _RECORDS = "database_workload.json", "database_tuning_record.json"
_RUN, _UNCHARGED = "run.json", "uncharged_s.json"


def host_cpu() -> str:
    import tvm

    return str(tvm.target.codegen.llvm_get_system_cpu())


def folder_of(model: Path, parent: Path = RECORDED_DIR) -> Path:
    """A recorded run holds only for the hardware that it was made on."""
    return parent / f"metaschedule-{model.stem}-{host_cpu()}-t{THREADS}"


def run_in(folder: Path) -> dict[str, Any] | None:
    """The recorded run's budget, trials and cost, if there is one."""
    return json.loads((folder / _RUN).read_text()) if (folder / _RUN).exists() else None


def _lower(model: Path) -> tuple[Any, Any]:
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    target = tvm.target.Target({"kind": "llvm", "mcpu": host_cpu(), "num-cores": THREADS})
    module = from_onnx(onnx.load(model))
    # This tells the passes that only the first parameter is no weight.
    module["main"] = module["main"].with_attr("num_input", 1)
    with target:
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.transform.CanonicalizeBindings()(module)
        module = relax.get_pipeline("zero")(module)
        return relax.transform.AttachAttrLayoutFreeBuffers()(module), target


def scheduled(model: Path, folder: Path) -> tuple[Any, Any]:
    """The module with a recorded run's winners and its weights rewritten, and the target."""
    module, target = _lower(model)
    from tvm.relax import transform

    with target:
        module = transform.MetaScheduleApplyDatabase(str(folder))(module)
        module = transform.SplitLayoutRewritePreproc()(module)
        # The weights are constants, so folding does the work of `LiftTransformParams`.
        module = transform.FoldConstant()(module)
        return transform.DeadCodeElimination()(module), target


def _tune(model: Path, trials: int, work: Path) -> None:
    module, target = _lower(model)
    from tvm.s_tir import meta_schedule

    before = time.process_time()
    import tvm.s_tir.tensor_intrin  # noqa: F401

    (work / _UNCHARGED).write_text(json.dumps(time.process_time() - before))

    def build(candidate: Any, target: Any, _params: Any) -> Any:
        import tvm

        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.driver.build(strip(candidate), target=target)

    builder, batch = meta_schedule.builder.LocalBuilder(f_build=build), min(64, trials)
    meta_schedule.relax_integration.tune_relax(
        module, {}, target, str(work), trials, num_trials_per_iter=batch, seed=1, builder=builder
    )


def _winners(records: list[str]) -> list[str]:
    """The fastest record of each workload."""
    best: dict[int, tuple[float, str]] = {}
    for line in records:
        workload, (_, seconds, *_) = json.loads(line)
        if seconds:
            entry = (sum(seconds) / len(seconds), line)
            best[workload] = min(entry, best.get(workload, entry))
    return [line for _, line in best.values()]


def record(model: Path, trials: int, folder: Path) -> None:
    """Keeps the search's cost and its winners in `folder`, from which `rebuild` makes the model.

    A search may take an hour, so its whole database and its cost stay under `RESULTS_DIR`,
    whatever fails afterwards.
    """
    (RESULTS_DIR / "metaschedule").mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=RESULTS_DIR / "metaschedule"))
    print(f"MetaSchedule's database is in {work}", file=sys.stderr)
    cost = metered([sys.executable, "-m", __spec__.name, str(model), str(trials), str(work)])
    records = (work / _RECORDS).read_text().splitlines()
    cpu_s = cost.cpu_s - json.loads((work / _UNCHARGED).read_text())
    run = {"budget": trials, "trials": len(records), "cpu": host_cpu(), "threads": THREADS}
    run |= {"cpu_s": round(cpu_s), "wall_s": round(cost.wall_s)}
    (work / _RUN).write_text(json.dumps(run) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _RECORDS).write_text("".join(f"{line}\n" for line in _winners(records)))
    for name in (_WORKLOADS, _RUN):  # The run is last, since it marks the folder as complete.
        shutil.copy(work / name, folder)


def rebuild(model: Path, folder: Path) -> Callable[[Any], Any]:
    """The recorded run's final model, as a function from an input array to the output array."""
    module, target = scheduled(model, folder)
    import tvm

    main = tvm.relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return lambda array: main(tvm.runtime.tensor(array)).numpy()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        source = model_path(sys.argv[1])
        record(source, int(sys.argv[2]), folder_of(source))
    else:
        _tune(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
