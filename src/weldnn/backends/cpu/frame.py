"""The words that Python and generated code share. Both sides take the layout from here."""

from __future__ import annotations

import enum

MOST_THREADS = 256


class Context(enum.IntEnum):
    """One run's state.

    The arguments' addresses follow, then free dimensions, then offsets that depend on them.
    """

    CONSTANTS = 0
    WORKSPACE = enum.auto()
    STATUS = enum.auto()
    POOL = enum.auto()
    # The kernels to run are those from FIRST to below LAST, so that the profiler can take them one by one.
    FIRST = enum.auto()
    LAST = enum.auto()
    # How many words into a Python tuple its items start, and how far into an array its address is. These
    # differ between versions of Python, which may share a cache.
    TUPLE_ITEMS = enum.auto()
    ARRAY_DATA = enum.auto()
    ARGUMENTS = enum.auto()


class Pool(enum.IntEnum):
    """The head of the thread pool, with the C library's functions. One mailbox for each worker follows."""

    BUSY = 0
    CREATE_THREAD = 8
    POST = enum.auto()
    WAIT = enum.auto()
    YIELD = enum.auto()
    WORKER = enum.auto()


class Mailbox(enum.IntEnum):
    """Mailbox n serves part n. The words that each job changes share one cache line."""

    STATE = 0
    TASK = enum.auto()
    CONTEXT = enum.auto()
    PARTS = enum.auto()
    LIFE = enum.auto()
    PART = enum.auto()
    THREAD = enum.auto()
    SEMAPHORE = 8
    WORDS = 16


class State(enum.IntEnum):
    IDLE = 0
    POSTED = enum.auto()
    TAKEN = enum.auto()
    STOP = enum.auto()


class Life(enum.IntEnum):
    UNBORN = 0
    AWAKE = enum.auto()
    ASLEEP = enum.auto()
