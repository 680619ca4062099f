"""Speaks to systemd where it is there: readiness, the watchdog, and logs for the journal."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from typing import Any

import structlog

from trimfleet.core.text.user_text import printable

_SYSLOG_LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def _to_journal() -> bool:
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def configure_logs(level: str) -> None:
    """Logs each event as one logfmt line.

    The journal has its own clock, and reads <N> as the priority.
    """
    journal, render = (
        _to_journal(),
        structlog.processors.LogfmtRenderer(
            key_order=["timestamp", "level", "event"], drop_missing=True
        ),
    )

    def line(logger: Any, method: str, event: Any) -> str:
        prefix = f"<{_SYSLOG_LEVELS[event['level']]}>" if journal else ""
        return prefix + printable(render(logger, method, event))

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            *([] if journal else [structlog.processors.TimeStamper("iso")]),
            structlog.processors.format_exc_info,
            line,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            contextlib.suppress(OSError),
        ):
            abstract = "\0" + address[1:] if address.startswith("@") else address
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, abstract)


async def feed_watchdog() -> None:
    """Keeps telling systemd that the daemon is alive, which stops if the event loop is stuck."""
    if microseconds := int(os.environ.get("WATCHDOG_USEC") or 0):
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(microseconds / 2e6)
