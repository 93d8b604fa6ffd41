"""`weldnn devices` and `weldnn cache`."""

import logging

from weldnn.cli.terminal import Report
from weldnn.module import cache
from weldnn.runtime import platform
from weldnn.tools.formatting import TextTable, megabytes


def devices() -> Report:
    """List the processor and each GPU by the name that `--backends` takes, and say why one is missing."""
    from weldnn.backends.cpu.processor import host_processor
    from weldnn.backends.gpu.devices import list_devices

    # The table gives the reasons that opening a device would also log.
    logging.getLogger("weldnn").setLevel(logging.ERROR)
    target, cores = host_processor(), platform.usable_cores()
    details = f"usable cores: {cores}; target {target.name}: {' '.join(target.features) or 'no extensions'}"
    processor = {"backend": "cpu", "device": platform.cpu_name(), "details": details}
    processor_facts = {"cores": cores, "target": target.name, "features": target.features}
    found = [processor | processor_facts, *(listing._asdict() for listing in list_devices())]
    rows = [[entry["backend"], entry["device"] or "none", entry["details"]] for entry in found]
    return Report({"devices": found}, [TextTable(["backend", "device", "details"], rows)])


def cache_info() -> Report:
    """Show the cache's folder and size. `WELDNN_CACHE_DIR` moves it, and `WELDNN_CACHE_MB` limits it."""
    info = cache.info()
    data = info._asdict() | {"folder": info.folder and str(info.folder)}
    folder = info.folder or "none, as there is no home folder and no WELDNN_CACHE_DIR"
    size = f"{megabytes(info.size)} of at most {megabytes(info.size_limit)}"
    return Report(data, [f"folder: {folder}", f"entries: {info.entries}", f"size: {size}"])


def cache_clear() -> Report:
    """Remove every compiled model. Running programs are not disturbed."""
    info = cache.info()
    cache.clear()
    text = f"entries removed: {info.entries} ({megabytes(info.size)})"
    return Report({"removed": info.entries, "freed": info.size}, [text])
