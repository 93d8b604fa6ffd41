"""Tells whoever is listening, such as the command line's progress bar, how far a compile has come."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from weldnn.runtime.background import stop_if_cancelled

_Item = TypeVar("_Item")
# Takes what is being done to kernels, how many are done, and how many there are.
Listener = Callable[[str, int, int], None]

_listener: contextvars.ContextVar[Listener] = contextvars.ContextVar("listener")


@contextlib.contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track(items: Iterable[_Item], activity: str, total: int) -> Iterator[_Item]:
    """The listener hears 0 first and `total` last, though there may be fewer items."""
    report = _listener.get(lambda *_: None)
    report(activity, 0, total)
    for done, item in enumerate(items, 1):
        stop_if_cancelled()
        yield item
        if done < total:
            report(activity, done, total)
    if total:
        report(activity, total, total)
