"""A model's profile as JSON records, and as a trace for Perfetto."""

import dataclasses
from typing import Any

from weldnn.runtime.reports import Profile, few


def kernel_records(profile: Profile, peak: float | None = None) -> list[dict[str, Any]]:
    """Each kernel's description, time and throughput.

    With the device's `peak` GMAC/s, also how much longer it took than its arithmetic would at that rate.
    """
    records, total = [], profile.seconds or 1
    for timed in profile:
        record = dataclasses.asdict(timed.kernel) | {"share": timed.seconds / total}
        for name in ("seconds", "calls", "gigamacs_per_second", "gigabytes_per_second"):
            record[name] = getattr(timed, name)
        if peak:
            record["seconds_over_floor"] = timed.seconds - (record["multiply_accumulates"] or 0) / peak / 1e9
        records.append(record)
    return records


def slowest(kernels: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """By the time over the arithmetic floor if the records have it, or else by the whole time."""
    return sorted(kernels, key=lambda kernel: -kernel.get("seconds_over_floor", kernel["seconds"]))[:count]


def chrome_trace(kernels: list[dict[str, Any]]) -> dict[str, Any]:
    """The median times end to end, on a track for each backend."""
    backends = dict.fromkeys(kernel["backend"] for kernel in kernels)
    tracks = {name: track for track, name in enumerate(backends, 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for name, track in tracks.items()
    ]
    # Whole nanoseconds, since a viewer drops slices that overlap by a rounding error.
    start = 0
    for kernel in kernels:
        length = round(kernel["seconds"] * 1e9)
        event = {"ph": "X", "name": few(kernel["nodes"] or kernel["operators"]), "cat": kernel["schedule"]}
        place = {"pid": 1, "tid": tracks[kernel["backend"]], "ts": start / 1e3, "dur": length / 1e3}
        events.append(event | place | {"args": kernel})
        start += length
    return {"traceEvents": events, "displayTimeUnit": "ns"}
