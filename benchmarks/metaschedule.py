"""The peer: TVM's MetaSchedule. `python -m benchmarks.metaschedule MODEL TRIALS` records a run.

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
from benchmarks.paths import RECORDED_DIR, model_path

THREADS = len(os.sched_getaffinity(0))


def host_cpu() -> str:
    import tvm

    return str(tvm.target.codegen.llvm_get_system_cpu())


def _folder_for(name: str, cpu: str) -> Path:
    return RECORDED_DIR / f"metaschedule-{name}-{cpu}-t{THREADS}"


def folder_of(name: str) -> Path:
    """A recorded run holds only for the hardware that it was made on.

    Recording takes an hour, so `PEER_CPU` may name another's run to use where this one has none.
    """
    own, other = _folder_for(name, host_cpu()), _folder_for(name, os.environ.get("PEER_CPU", ""))
    return other if other.exists() and not (own / "run.json").exists() else own


def _lower(name: str) -> tuple[Any, Any]:
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    target = tvm.target.Target({"kind": "llvm", "mcpu": host_cpu(), "num-cores": THREADS})
    module = from_onnx(onnx.load(model_path(name)))
    with target:
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.transform.CanonicalizeBindings()(module)
        return relax.get_pipeline("zero")(module), target


def _compile(module: Any, target: Any, database: Path) -> Any:
    import tvm

    with target:
        module = tvm.relax.transform.MetaScheduleApplyDatabase(str(database))(module)
    return tvm.compile(module, target)


def _tune(name: str, trials: int, winners: Path) -> None:
    module, target = _lower(name)
    from tvm.s_tir import meta_schedule

    before = time.process_time()
    import tvm.s_tir.tensor_intrin  # noqa: F401

    uncharged_s = time.process_time() - before

    def build(candidate: Any, target: Any, _params: Any) -> Any:
        import tvm

        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.driver.build(strip(candidate), target=target)

    with tempfile.TemporaryDirectory() as work:
        builder = meta_schedule.builder.LocalBuilder(f_build=build)
        meta_schedule.relax_integration.tune_relax(
            module, {}, target, work, trials, num_trials_per_iter=64, seed=1, builder=builder
        )
        _compile(module, target, Path(work)).export_library(f"{work}/model.so")
        records = Path(work, "database_tuning_record.json").read_text().splitlines()
        best: dict[int, tuple[float, str]] = {}
        for line in records:
            workload, (_, seconds, *_) = json.loads(line)
            entry = (sum(seconds) / len(seconds), line)
            best[workload] = min(entry, best.get(workload, entry))
        shutil.copy(Path(work, "database_workload.json"), winners)
    lines = "".join(f"{line}\n" for _, line in best.values())
    (winners / "database_tuning_record.json").write_text(lines)
    facts = {"trials": len(records), "uncharged_s": uncharged_s, "cpu": host_cpu()}
    print(json.dumps(facts))


def record(name: str, trials: int) -> None:
    """Keeps the run's cost and its winners, from which `rebuild` makes the same model again."""
    model_path(name)
    folder = _folder_for(name, host_cpu())
    folder.mkdir(parents=True, exist_ok=True)
    cost = metered([sys.executable, "-m", __spec__.name, name, str(trials), str(folder)])
    run = json.loads(cost.stdout.splitlines()[-1])
    run["cpu_s"] = round(cost.cpu_s - run.pop("uncharged_s"))
    run.update(wall_s=round(cost.wall_s), threads=THREADS)
    (folder / "run.json").write_text(json.dumps(run) + "\n")


def rebuild(name: str) -> Callable[[Any], Any]:
    """The recorded run's final model, as a function from an input array to the output array."""
    module, target = _lower(name)
    import tvm

    executable = _compile(module, target, folder_of(name))
    main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
    return lambda array: main(tvm.runtime.tensor(array)).numpy()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        record(sys.argv[1], int(sys.argv[2]))
    else:
        _tune(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
