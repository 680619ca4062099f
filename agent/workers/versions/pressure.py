"""A neighbour that takes the last cache and the memory's bandwidth, and none of a model's time."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

from trimfleet.runtime.tensors import Array

_CHUNK_BYTES = 2**21
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 2**23, 2**28
_MOST_STREAMS = 4
_CALIBRATION_S = 0.05


@contextlib.contextmanager
def pinned(cores: Sequence[int]) -> Iterator[None]:
    """This thread, and the pool's workers that serve it, stay on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def buffer_for(cache_bytes: int) -> Array:
    """Twice the last cache, as rows of one chunk each."""
    size = 2 * min(max(cache_bytes, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES)
    return np.ones((size // _CHUNK_BYTES, _CHUNK_BYTES // 8), np.int64)


class _MemoryStream:
    """Reads and writes a buffer's chunks, round and round. numpy does that without the GIL."""

    def __init__(self, buffer: Array) -> None:
        self._buffer, self.chunks = buffer, 0

    def step(self) -> None:
        chunk = self._buffer[self.chunks % len(self._buffer)]
        np.add(chunk, 1, out=chunk)
        self.chunks += 1

    def run(self, core: int, chunk_s: float, stop: threading.Event) -> None:
        """One chunk every `chunk_s`, or as fast as it can."""
        os.sched_setaffinity(0, [core])
        due = time.monotonic()
        while not stop.wait(max(0.0, due - time.monotonic())):
            self.step()
            due += chunk_s


class Neighbour:
    """Presses on a model, with a pressure from 0 to 1.

    On `spare` cores it streams through the buffer while the model runs, at that share of the
    bandwidth which it measured for itself. With no spare core, a model meets its neighbours only
    between its turns. So before each run this one displaces that share of the last cache.
    """

    def __init__(self, buffer: Array, spare: Sequence[int]) -> None:
        self._cores = spare[-_MOST_STREAMS:]
        self._streams = list(map(_MemoryStream, np.array_split(buffer, len(self._cores) or 1)))
        self._cache_chunks, self._chunks_before_run = len(buffer) // 2, 0
        self._fastest_chunk_s = self._calibrated() if spare else 0.0

    @property
    def streamed_bytes(self) -> int:
        return _CHUNK_BYTES * sum(stream.chunks for stream in self._streams)

    def _calibrated(self) -> float:
        """The seconds that a stream takes for a chunk, when all of them go as fast as they can."""
        began = time.monotonic()
        with self._streaming(0.0):
            time.sleep(_CALIBRATION_S)
        chunks = max(1, self.streamed_bytes // _CHUNK_BYTES)
        return (time.monotonic() - began) * len(self._streams) / chunks

    @contextlib.contextmanager
    def _streaming(self, chunk_s: float) -> Iterator[None]:
        stop = threading.Event()
        threads = [
            threading.Thread(target=stream.run, args=(core, chunk_s, stop), daemon=True)
            for stream, core in zip(self._streams, self._cores, strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def pressing(self, pressure: float) -> contextlib.AbstractContextManager[None]:
        """Within it, call `before_run` ahead of each run."""
        self._chunks_before_run = 0 if self._cores else round(pressure * self._cache_chunks)
        if self._cores and pressure:
            return self._streaming(self._fastest_chunk_s / pressure)
        return contextlib.nullcontext()

    def before_run(self) -> None:
        for _ in range(self._chunks_before_run):
            self._streams[0].step()
