"""A program for `trimfleet doctor`: starts CUDA, and prints why if that fails.

With the argument `sandboxed`, it first confines itself as a child on a GPU does.
"""

import os
import sys

from trimfleet.agent.workers import sandbox
from trimfleet.core.errors import brief


def _start(*, sandboxed: bool) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would spend seconds on it.
    import tvm

    from trimfleet.runtime.cuda import gpu_device

    if sandboxed:
        sandbox.confine(sandbox.system_paths(), [os.getcwd(), os.devnull], for_gpu=True)
        sandbox.forbid_processes()
    device = gpu_device()
    tvm.runtime.empty((1,), "float32", device).numpy()  # Only this makes a context.


if __name__ == "__main__":
    try:
        _start(sandboxed="sandboxed" in sys.argv)
    except Exception as error:
        print(brief(error), flush=True)
        os._exit(1)  # After a failure, TVM may abort as it cleans up.
