"""Runs the module that its first argument names, with torch out of reach.

TVM would import torch, which takes seconds, and a torch that hangs would then stop us too.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
