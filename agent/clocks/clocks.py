"""One device's clocks, as the agent offers them."""

import asyncio
import contextlib
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

import msgspec

from trimfleet.agent.clocks import changes, cpufreq, keeper, nvidia
from trimfleet.agent.config import AgentConfig
from trimfleet.core.device import Device
from trimfleet.core.errors import BadInputError, DeniedError, TrimfleetError, UnsuitableHostError
from trimfleet.core.load import CLOCKS, CPU_CLOCK, Control


def notes_in(folder: Path) -> Path:
    """Of an agent's own folder in its state."""
    return folder / "clocks"


@contextlib.asynccontextmanager
async def _while_alive(process: asyncio.subprocess.Process) -> AsyncIterator[None]:
    async def watch() -> None:
        await process.wait()
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        raise UnsuitableHostError("the process that held the clocks has died") from None


class Clocks:
    """Offers one device's clocks as controls, and sets them for the length of a measurement.

    `tell` hears why the device must get no work while its clocks are stuck, and then "".
    """

    def __init__(
        self, config: AgentConfig, device: Device, folder: Path, tell: Callable[[str], None]
    ) -> None:
        self._config, self._device, self._tell = config, device, tell
        self._note, self._turn = notes_in(folder) / f"{device.id}.json", asyncio.Lock()
        self._offered: dict[str, tuple[int, ...]] = {}
        self._ending: asyncio.Task[None] | None = None

    def _why_not(self, name: str) -> str:
        config, device = self._config, self._device
        if bool(device.gpu) == (name == CPU_CLOCK):
            return (
                "the model is for a GPU, whose meter would not see what the CPU saves"
                if device.gpu
                else "the model is for a CPU"
            )
        if not config.allow_clocks:
            return "the agent's config lacks `allow_clocks = true`"
        if device.id.startswith("MIG"):
            return "a MIG slice shares its board's clocks"
        if config.share_gpus if device.gpu else config.shared_host:
            return "the device is shared with other programs (`shared_host` or `share_gpus`)"
        return ""

    async def _levels(self, name: str) -> tuple[int, ...]:
        """Only trying tells whether the hardware and the agent's privileges allow it."""
        device = self._device
        async with self._turn:  # While no other measurement has the limits lowered.
            with changes.explained():
                if device.gpu:
                    board = await asyncio.to_thread(nvidia.board_of, device.id)
                    levels = await asyncio.to_thread(nvidia.levels, board, name)
                else:
                    levels = cpufreq.levels(self._config.cpufreq, device.cores)
        if len(levels) < 2:
            raise UnsuitableHostError("the device has only one value for it")
        if name not in self._offered:
            async with self._kept({name: levels[-2]}):
                pass
        return tuple(levels)

    async def controls(self) -> tuple[list[Control], dict[str, str]]:
        """Those that can be set, up to the limits in force now, and why the others cannot."""
        left_out = {name: why for name in CLOCKS if (why := self._why_not(name))}
        for name in (each for each in CLOCKS if each not in left_out):
            try:
                self._offered[name] = await self._levels(name)
            except TrimfleetError as error:
                left_out[name] = str(error)
                self._offered.pop(name, None)
        return [Control(*each) for each in self._offered.items()], left_out

    async def _end(self, process: asyncio.subprocess.Process) -> None:
        """The next change waits for this, even if its caller does not."""
        try:
            assert process.stdin is not None
            process.stdin.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 2 * keeper.RETRY_S)
            stuck = False
            while True:  # The keeper has done it, unless that failed or was killed.
                try:
                    await asyncio.to_thread(changes.restore, self._note, self._config.cpufreq)
                    break
                except TrimfleetError as error:
                    if not stuck:
                        self._tell(str(error))
                    stuck = True
                await asyncio.sleep(keeper.RETRY_S)
            if stuck:
                self._tell("")
            await process.wait()
        finally:
            self._turn.release()

    @contextlib.asynccontextmanager
    async def _kept(self, clocks: dict[str, int]) -> AsyncIterator[None]:
        device, command = self._device, (sys.executable, "-P", "-m", keeper.__name__)
        change = changes.Change(
            str(self._note),
            str(self._config.cpufreq),
            device.cores,
            device.id if device.gpu else "",
            clocks,
        )
        await self._turn.acquire()
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, start_new_session=True
            )
        except BaseException:
            self._turn.release()
            raise
        try:
            assert process.stdin is not None and process.stdout is not None
            process.stdin.write(msgspec.json.encode(change) + b"\n")
            if (answer := (await process.stdout.readline()).decode().strip()) != keeper.READY:
                raise UnsuitableHostError(answer or "the process that sets the clocks has died")
            async with _while_alive(process):
                yield
        finally:
            self._ending = asyncio.create_task(self._end(process))
            await asyncio.wait([self._ending])

    @contextlib.asynccontextmanager
    async def set_to(self, clocks: Mapping[str, int]) -> AsyncIterator[bool]:
        """Yields whether the device is held for the caller, which it is if anything is changed."""
        if clocks.keys() - self._offered.keys():
            left_out = (await self.controls())[1]
            for name in clocks.keys() - self._offered.keys():
                raise DeniedError(
                    f"{name} cannot be set: {left_out.get(name, 'there is no such control')}"
                )
        if odd := [name for name, value in clocks.items() if value not in self._offered[name]]:
            raise BadInputError(f"{odd[0]} must be one of {list(self._offered[odd[0]])}")
        lowered = {name: value for name, value in clocks.items() if value < self._offered[name][-1]}
        async with self._kept(lowered) if lowered else contextlib.nullcontext():
            yield bool(lowered)
