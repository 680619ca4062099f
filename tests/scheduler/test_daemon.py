import subprocess
import sys

_LATER = """
from trimfleet.scheduler.daemon import use_one_thread
use_one_thread()
import scipy.optimize, sklearn.gaussian_process, threadpoolctl, xgboost
print(*(each["num_threads"] for each in threadpoolctl.threadpool_info()))
"""


def test_libraries_that_load_later_get_one_thread_too(monkeypatch):
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(variable, "2")
    threads = subprocess.check_output([sys.executable, "-P", "-c", _LATER], text=True).split()
    assert len(threads) >= 2
    assert set(threads) == {"1"}
