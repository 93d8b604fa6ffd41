"""Lets a caller stop a long run. Signals need nothing of this: their handlers run at the same places."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_callback: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "callback", default=None
)


@contextlib.contextmanager
def checking(callback: Callable[[], None]) -> Iterator[None]:
    """Inside, a run calls `callback` between its steps and every few milliseconds of a loop.

    It stops with whatever that raises.
    """
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def check() -> None:
    if callback := _callback.get():
        callback()
