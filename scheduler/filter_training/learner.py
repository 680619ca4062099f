"""Which network is in use, and when and how the next one is made."""

import asyncio
import contextlib
import functools
import importlib.resources
import os
import sys
import time
from asyncio.subprocess import PIPE

import msgspec
import structlog

from trimfleet.core.errors import BadInputError, TrimfleetError, WrongStateError, error_for
from trimfleet.core.knowledge import FilterMode, FilterQuality, FilterVersion
from trimfleet.core.subject import Subject
from trimfleet.filter.features import Example
from trimfleet.filter.network import Network
from trimfleet.filter.quality import quality_of
from trimfleet.scheduler.data.teams import TeamFilter
from trimfleet.scheduler.filter_training import trainer
from trimfleet.scheduler.filter_training.examples import examples_of
from trimfleet.scheduler.store import Store

PRETRAINED = FilterVersion(0, FilterMode.ON, 0.0, "ships with trimfleet")
# As many as the paper had. The cost of training does not grow with the store.
_LATEST = 20_000
# A network that knows nothing of a job's device is trained this many times sooner.
_SOONER = 4
# After a training the next waits this many times its CPU time, however fast trials come.
_REST = 50
_SHIPPED = importlib.resources.files("trimfleet.filter") / "pretrained.safetensors"
log = structlog.get_logger()


@functools.cache
def _shipped() -> Network:
    return Network.from_bytes(_SHIPPED.read_bytes())


def _is_outdated(subject: Subject) -> bool:
    """Whether an older agent described it: without traits, for sketches that now have them."""
    known = _shipped().encoder.knows
    return not subject.traits and any(known(subject, start) for start in subject.starts)


def _children_cpu_s() -> float:
    return sum(os.times()[2:4])


async def _run_trainer(request: trainer.Request) -> trainer.Answer:
    command = (sys.executable, "-P", "-m", trainer.__name__)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=os.environ | threads
    )
    try:
        output, errors = await process.communicate(msgspec.msgpack.encode(request))
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        last = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrimfleetError(f"training ended with status {process.returncode}. {last}")
    answer = msgspec.msgpack.decode(output, type=trainer.Answer)
    if answer.problem:
        raise error_for(answer.reason, answer.problem)
    return answer


class Learner:
    """Keeps the filter's networks, and retrains them as trials come in.

    `retrain_every` is in trials; 0 leaves training to the operator.
    """

    def __init__(self, store: Store, retrain_every: int) -> None:
        self._store, self._retrain_every = store, retrain_every
        self._networks: dict[FilterMode, Network | None] = {}
        self._training = asyncio.Lock()
        self._background: asyncio.Task[None] | None = None
        self._tried_at: dict[FilterMode, int] = {}
        self._rests_until = self._trainer_s = self._reading_s = 0.0

    async def versions(self) -> list[FilterVersion]:
        return [*await self._store.filters.versions(), PRETRAINED]

    async def _in_use(self, mode: FilterMode) -> int | None:
        return next((v.number for v in await self.versions() if v.mode is mode and v.adopted), None)

    async def weights(self, mode: FilterMode, number: int | None) -> tuple[int, bytes]:
        """The number and the weights of version `number`, or without one of the version in use."""
        number = await self._in_use(mode) if number is None else number
        if number is None:
            raise WrongStateError(
                "no filter of that kind has been trained yet. See `trimfleet filter train`."
            )
        if number == PRETRAINED.number:
            return number, _SHIPPED.read_bytes()
        return number, await self._store.filters.weights(number)

    async def network(self, mode: FilterMode) -> Network | None:
        """The network in use, or None while there is none. A job is then slower, but goes on."""
        if mode not in self._networks:
            try:
                self._networks[mode] = Network.from_bytes((await self.weights(mode, None))[1])
            except (BadInputError, WrongStateError) as error:
                log.info("tuning without a filter", reason=str(error))
                self._networks[mode] = None
        return self._networks[mode]

    async def ranker(self) -> Network:
        """The network in use, or else the one that ships, since release 0.1.0's cannot rank."""
        in_use = await self.network(FilterMode.ON)
        return in_use if in_use and in_use.ranks else _shipped()

    async def _add(self, weights: bytes, origin: str, last: int, *, adopted: bool) -> FilterVersion:
        network = Network.from_bytes(weights)
        version = await self._store.filters.add(
            network.mode, origin, weights, last, adopted=adopted
        )
        if adopted:
            self._networks[network.mode] = network
        log.info("new filter", version=version.number, origin=origin, adopted=adopted)
        return version

    async def adopt(self, weights: bytes) -> FilterVersion:
        last = await self._store.trials.last_number()
        return await self._add(weights, "imported", last, adopted=True)

    async def _examples(self, teams: TeamFilter) -> list[Example]:
        return await asyncio.to_thread(examples_of, await self._store.trials.latest(_LATEST, teams))

    async def evaluate(
        self, mode: FilterMode, number: int | None, teams: TeamFilter
    ) -> FilterQuality:
        number, weights = await self.weights(mode, number)
        network = Network.from_bytes(weights)
        return await asyncio.to_thread(quality_of, network, number, await self._examples(teams))

    async def _lessons(self, mode: FilterMode, *, asked: bool) -> list[Example]:
        """Outdated trials would teach the ranker to do without its features. They are used only if
        an operator `asked` for a training, and there are no others.
        """
        examples = await self._examples(self._store.teams.shares_trials)
        current = [each for each in examples if not _is_outdated(each[0])]
        return current if mode is FilterMode.ON and (current or not asked) else examples

    async def train(
        self, mode: FilterMode, *, fresh: bool = False, asked: bool = True
    ) -> FilterVersion:
        async with self._training:
            last, began_s = await self._store.trials.last_number(), time.process_time()
            self._tried_at[mode] = last
            earlier = None if fresh or mode is not FilterMode.ON else await self.ranker()
            request = trainer.Request(
                mode,
                await self._lessons(mode, asked=asked),
                earlier.to_bytes() if earlier else None,
            )
            reading_s, children_s = time.process_time() - began_s, _children_cpu_s()
            try:
                made = await _run_trainer(request)
            finally:
                self._trainer_s += (spent_s := _children_cpu_s() - children_s)
                self._reading_s += reading_s
                self._rests_until = time.monotonic() + _REST * (reading_s + spent_s)
            before = "" if made.before is None else f", from {made.before:.3g}"
            origin = f"trained on {made.trials} trials; loss {made.loss:.3g}{before}"
            better = made.before is None or made.loss < made.before
            return await self._add(made.weights, origin, last, adopted=better)

    async def _train_if_due(self, mode: FilterMode, every: int) -> None:
        try:
            since = max(await self._store.filters.last_trial(mode), self._tried_at.get(mode, 0))
            if await self._store.trials.last_number() - since >= every:
                await self.train(mode, asked=False)
        except (TrimfleetError, OSError) as error:
            log.warning("the filter was not retrained", reason=str(error))

    def consider_training(self, mode: FilterMode, *, ignorant: bool) -> None:
        """Starts a training in the background, if one is due.

        `ignorant` says that the network has nothing to say about a job, which brings that forward.
        """
        busy = self._background and not self._background.done()
        if self._retrain_every and not busy and time.monotonic() > self._rests_until:
            every = self._retrain_every // (_SOONER if ignorant else 1)
            self._background = asyncio.create_task(self._train_if_due(mode, max(1, every)))

    def settle(self) -> tuple[float, float]:
        """CPU seconds since the last call: the trainer's, and ours in reading its trials."""
        spent = self._trainer_s, self._reading_s
        self._trainer_s = self._reading_s = 0.0
        return spent

    async def close(self) -> None:
        if self._background:
            self._background.cancel()
            await asyncio.wait([self._background])
