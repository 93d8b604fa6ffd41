"""All that depends on the operating system."""

from weldnn.runtime.platform.control_groups import usable_cores
from weldnn.runtime.platform.linux import (
    Code,
    Lock,
    accelerator_files,
    allocate,
    cache_sizes,
    cpu_features,
    cpu_name,
    is_trusted,
    library_address,
    machine,
    make_semaphore,
    open_regular_file,
    peak_memory,
    release,
    return_freed_memory,
    wake_and_join,
)

__all__ = [
    "Code",
    "Lock",
    "accelerator_files",
    "allocate",
    "cache_sizes",
    "cpu_features",
    "cpu_name",
    "is_trusted",
    "library_address",
    "machine",
    "make_semaphore",
    "open_regular_file",
    "peak_memory",
    "release",
    "return_freed_memory",
    "usable_cores",
    "wake_and_join",
]
