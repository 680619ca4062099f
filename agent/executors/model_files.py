"""Where a model's files lie in the cache, and the limits that suit a model of their size."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from trimfleet.agent.cache import Hold
from trimfleet.agent.executors.executor import lenient
from trimfleet.core.manifest import require_runnable
from trimfleet.core.model import Source
from trimfleet.core.trial import Limits

# A whole model may take this many times a candidate's time, and this many copies of its weights.
_MODEL_TIMEOUTS, _MODEL_COPIES = 20, 12


def weights_of(hold: Hold, source: Source) -> tuple[str, ...]:
    return tuple(str(hold.blob(digest)) for digest in source.weights)


def located(hold: Hold, files: Mapping[str, str]) -> dict[str, str]:
    """A tuned model's files: from their digests to their paths, by name."""
    require_runnable(files)
    return {name: str(hold.blob(digest)) for name, digest in files.items()}


def limits_for(files: Iterable[str | Path], trial: Limits) -> Limits:
    trial = lenient(trial)
    memory_bytes = trial.memory_bytes + _MODEL_COPIES * sum(map(os.path.getsize, files))
    return Limits(_MODEL_TIMEOUTS * trial.timeout_s, memory_bytes)
