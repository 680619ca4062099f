"""The variables that children get, and the name that `ps` shows for one on a GPU."""

import os

PLUGINS_VARIABLE = "TRIMFLEET_SKETCHES"
"""Names modules, separated by commas, that the fork server imports to add sketches."""

PASSED_VARIABLES = (
    *("PATH", "CC", "LD_LIBRARY_PATH", "LIBRARY_PATH"),
    # These decide which packages Python finds, and children must find the agent's.
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "HOME"),
    *("LANG", "LC_ALL", "LC_CTYPE"),
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
    PLUGINS_VARIABLE,
)
"""All that children see of the agent's environment."""

SET_VARIABLES = {
    # A thread pool in the fork server would not survive a fork.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # Idle pool threads stop spinning after milliseconds rather than tenths of a second.
    "TVM_THREAD_POOL_SPIN_COUNT": "30000",
    # ONNX Runtime would otherwise collect usage data for its maker.
    "ORT_DISABLE_TELEMETRY": "1",
    # A child that is given a GPU names it here. The driver's cache folder is out of its reach.
    "CUDA_VISIBLE_DEVICES": "",
    "CUDA_CACHE_DISABLE": "1",
}


def child_environment() -> dict[str, str]:
    passed = {name: value for name, value in os.environ.items() if name in PASSED_VARIABLES}
    return passed | SET_VARIABLES


def process_name(uuid: str) -> str:
    """What a child on this GPU calls itself, within the 15 characters that Linux keeps."""
    return f"trimfleet{uuid[-6:]}"
