"""The reserve that an import's copies are made in."""

import platform
import subprocess
import sys

import pytest

_COPIES = """
import resource
from trimfleet.agent.workers.heap import reserve_heap

before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
reserve_heap(2**27)
for _ in range(10):
    block = b"x" * (40 * 2**20)
    del block
print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * resource.getpagesize())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc's allocator")
def test_large_blocks_use_the_same_pages_again():
    faulted_bytes = int(subprocess.check_output([sys.executable, "-c", _COPIES]))
    assert faulted_bytes < 2 * 40 * 2**20
