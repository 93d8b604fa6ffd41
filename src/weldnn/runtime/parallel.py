"""An ordered parallel map on plain threads.

`concurrent.futures` would not do. It refuses work once the main thread has ended. It also takes a lock
before a fork, and a fork then waits for the compiles under way (see `background`), which may need that lock.
"""

from __future__ import annotations

import collections
import contextvars
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def parallel_map(
    function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int
) -> Iterator[_Result]:
    """Like `map`, with up to `threads` calls at once. Each sees the caller's context variables.

    A call's exception is raised in place of its result. Then, or when the caller stops iterating, the calls
    that have not started are dropped and the others are waited for, so no thread outlives the iterator.
    """
    if min(threads, len(items)) <= 1:
        yield from map(function, items)
        return
    outcomes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in items]
    waiting = collections.deque(zip(items, outcomes))

    def work() -> None:
        while True:
            try:
                item, outcome = waiting.popleft()
            except IndexError:
                return
            try:
                outcome.put((function(item), None))
            except BaseException as error:
                outcome.put((None, error))

    workers = [
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name="weldnn-map")
        for _ in range(min(threads, len(items)))
    ]
    try:
        for worker in workers:
            worker.start()
        for outcome in outcomes:
            result, error = outcome.get()
            if error is not None:
                raise error
            yield result
    finally:
        waiting.clear()
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
