"""Loads each model's folder into the engine, and again whenever the folder changes."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import structlog
from prometheus_client import CollectorRegistry, Counter

from trimfleet.core.errors import BadInputError, TrimfleetError, brief, error_for
from trimfleet.core.manifest import DROP_IN, MANIFEST, RUNNABLE, places_of
from trimfleet.runtime.choosing import choose
from trimfleet.server.daemon.affinity import on_cores
from trimfleet.server.daemon.config import ModelConfig
from trimfleet.server.engine.engine import Engine
from trimfleet.server.engine.served import LoadedModel

_LOOK_EVERY_S = 0.5

log = structlog.get_logger()


def _files_of(folder: Path, *, partitioned: bool = True) -> list[Path]:
    drop_ins = places_of(folder, DROP_IN) if partitioned else []
    return [*(folder / name for name in RUNNABLE), *drop_ins]


def _state_of(folder: Path) -> object:
    """A value that changes with any file that a model needs, also through links and fan-outs."""
    state, members = {}, [folder]
    with contextlib.suppress(OSError):
        if not (folder / MANIFEST).exists():
            members += folder.glob("[!.]*/")
    for path in (path for member in members for path in _files_of(member)):
        with contextlib.suppress(OSError):
            found = path.stat()
            state[path] = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return state


def _add_copy(engine: Engine, model: ModelConfig) -> LoadedModel:
    """Loads a private copy, since the runtime maps the weights' file into memory.

    A `cp` over the original would otherwise change the answers, or end the process with SIGBUS.
    """
    chosen, manifest = choose(model.folder, engine.cores, 0)
    with tempfile.TemporaryDirectory(prefix="trimfleet-") as copy:
        for path in filter(Path.is_file, _files_of(chosen, partitioned=manifest.partitioned)):
            try:
                shutil.copyfile(path, Path(copy, path.name))
            except OSError as error:
                raise BadInputError(
                    f"cannot copy {path} to {Path(copy).parent}: {error.strerror}. The server must "
                    "be able to read it, and needs room for it in TMPDIR."
                ) from None
        try:
            return engine.add(model.name, copy, model.slo)
        except TrimfleetError as error:
            raise error_for(error.reason, str(error).replace(copy, str(chosen))) from None


class Folders:
    """The models' folders, and the state in which each was last tried."""

    def __init__(
        self,
        engine: Engine,
        cores: set[int],
        models: Sequence[ModelConfig],
        registry: CollectorRegistry,
    ) -> None:
        self._engine, self._cores, self._models = engine, cores, models
        self._tried: dict[str, object] = {}
        self._reloading = False
        self._swaps, self._failures = (
            Counter(f"trimfleet_server_{name}", meaning, ["model"], registry=registry)
            for name, meaning in (
                ("swaps", "Times that the model was replaced."),
                ("failed_swaps", "Changes of the folder that left the old model in use."),
            )
        )
        for model in models:
            self._swaps.labels(model.name)
            self._failures.labels(model.name)

    def load(self, model: ModelConfig) -> None:
        """This call blocks while the engine measures the model."""
        self._tried[model.name] = _state_of(model.folder)
        with on_cores(self._cores):
            served = _add_copy(self._engine, model)
        figures = {
            "model": model.name,
            "latency_ms": float(f"{1e3 * served.latency_s:.3g}"),
            "target_ms": round(1e3 * served.target_s, 3),
        }
        batched = f"up to {served.most_rows} rows" if served.most_rows else "no"
        log.info("loaded", **figures, batched=batched, folder=str(model.folder))
        if served.costs.problem:
            why = served.costs.problem
            log.warning("the model fails on sample inputs, so its latency is a guess", error=why)
        elif served.target_s < served.latency_s:
            log.warning("the target is below the model's latency, so it will be missed", **figures)

    def reload(self) -> None:
        """Has `watch` load every folder again, changed or not."""
        self._reloading = True

    def _swap(self, model: ModelConfig) -> None:
        try:
            self.load(model)
        except Exception as error:  # A damaged file can fail in any library that reads it.
            log.warning("keeping the previous model", model=model.name, error=brief(error))
            self._failures.labels(model.name).inc()
        else:
            self._swaps.labels(model.name).inc()

    def _states(self) -> dict[str, object]:
        return {model.name: _state_of(model.folder) for model in self._models}

    async def watch(self) -> None:
        """A chore. A folder is loaded once two looks agree, so not while it is being written."""
        before = dict(self._tried)
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            reloading, self._reloading = self._reloading, False
            now = await asyncio.to_thread(self._states)
            for model in self._models:
                if reloading or self._tried[model.name] != now[model.name] == before[model.name]:
                    await asyncio.to_thread(self._swap, model)
            before = now
