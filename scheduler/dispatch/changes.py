"""Wakes whoever waits for something to change."""

import asyncio
import contextlib


class Changes:
    """An event that every waiter sees once, and that resets itself."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self, within_s: float) -> None:
        """Returns at the next change, or after `within_s`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self._next.wait()
