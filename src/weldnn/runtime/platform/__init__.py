"""All that depends on the operating system."""

from weldnn.runtime.platform.control_groups import usable_cores
from weldnn.runtime.platform.cores import biggest_core
from weldnn.runtime.platform.linux import (
    Code,
    Lock,
    accelerator_files,
    address_of,
    allocate,
    cpu_features,
    cpu_name,
    is_trusted,
    machine,
    make_semaphore,
    map_file,
    open_regular_file,
    peak_memory,
    release,
    return_freed_memory,
    start_thread,
    thread_functions,
    user_cache_folder,
    wake_and_join,
)

__all__ = [
    "Code",
    "Lock",
    "accelerator_files",
    "address_of",
    "allocate",
    "biggest_core",
    "cpu_features",
    "cpu_name",
    "is_trusted",
    "machine",
    "make_semaphore",
    "map_file",
    "open_regular_file",
    "peak_memory",
    "release",
    "return_freed_memory",
    "start_thread",
    "thread_functions",
    "usable_cores",
    "user_cache_folder",
    "wake_and_join",
]
