import numpy as np

from support import manual
from support.kernels import run_kernel
from trimfleet.compiler.sketches import SKETCHES, Arg, Workload
from trimfleet.compiler.workload import Map, Step
from trimfleet.core.space import Candidate


def test_the_manual_s_sketch_computes():
    before = list(SKETCHES)
    steps = (Step("arg", (0,)), Step("arg", (1,)), Step("add", (0, 1)))
    transposed, broadcast = Arg((3, 5), (1, 3)), Arg((3, 5), (0, 1), offset=2)
    workload = Workload(Map(), (transposed, broadcast), steps, Arg.dense((3, 5)))
    a, b = np.arange(15, dtype=np.float32), 100 * np.arange(7, dtype=np.float32)
    try:
        exec(manual.block("docs/kernels.md", "python", "SKETCHES"), {})
        candidate = Candidate(workload.digest, "one_by_one", 1, {"shares": 1})
        found = run_kernel(workload, candidate, [a, b])
    finally:
        SKETCHES[:] = before
    np.testing.assert_array_equal(found.reshape(3, 5), a.reshape(5, 3).T + b[2:])
