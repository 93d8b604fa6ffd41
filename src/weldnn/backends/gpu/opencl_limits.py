"""What an OpenCL device says of itself, as the compiler's target.

Kernels use no `constant` memory and no sub-buffers, so the limits on those do not matter.
"""

from __future__ import annotations

import pyopencl as cl

from weldnn.backends.gpu.target import SPARE_LOCAL_BYTES, UNLIMITED, GpuTarget

_MOBILE_VENDORS = ("arm", "qualcomm", "imagination", "vivante", "broadcom")
_NVIDIA = "cl_nv_device_attribute_query"
# With less local memory than this, few of the desktop schedules' candidates fit.
_USEFUL_LOCAL_BYTES = 16 * 1024


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


def refusal_of(device: cl.Device) -> str | None:
    """What the specification allows a device, and no kernel can make up for. See `Driver.refusal`."""
    floats, config = device.single_fp_config, cl.device_fp_config
    faults = {
        "has no compiler": not device.compiler_available,
        "is big-endian": not device.endian_little,
        "rounds floats towards zero": not floats & config.ROUND_TO_NEAREST,
        "has no infinities or NaN": not floats & config.INF_NAN,
    }
    return " and ".join(fault for fault, is_present in faults.items() if is_present) or None


def _lacks_of(device: cl.Device, extensions: frozenset[str]) -> frozenset[str]:
    floats, config = device.single_fp_config, cl.device_fp_config
    is_embedded = device.profile == "EMBEDDED_PROFILE"
    lacks = {
        "int64": is_embedded and "cles_khr_int64" not in extensions,
        "exact_division": not floats & config.CORRECTLY_ROUNDED_DIVIDE_SQRT,
        # Even a device that lists a fused multiply-add may run it at a fraction of the speed of `mad`.
        "fast_fma": _NVIDIA not in extensions and not (is_embedded and floats & config.FMA),
        # In the embedded profile, `mad` may give any value.
        "exact_mad": is_embedded and not floats & config.FMA,
        "long_loops": "llvmpipe" in device.name,
        "widening": device.platform.name == "rusticl",
    }
    return frozenset(name for name, is_lacking in lacks.items() if is_lacking)


def target_of(device: cl.Device) -> GpuTarget:
    extensions, vendor = frozenset(device.extensions.split()), device.vendor.lower()
    is_nvidia, is_adreno = _NVIDIA in extensions, vendor.startswith("qualcomm")
    is_mobile_gpu = is_gpu(device) and vendor.startswith(_MOBILE_VENDORS)
    has_local_memory = (
        device.local_mem_type == cl.device_local_mem_type.LOCAL
        and device.local_mem_size >= _USEFUL_LOCAL_BYTES
    )
    is_desktop = is_gpu(device) and has_local_memory and not is_mobile_gpu
    halves = device.half_fp_config if "cl_khr_fp16" in extensions and not is_nvidia else 0
    version = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if is_nvidia else 0
    # NVIDIA's compiler fits a kernel to its work-group. Others' limits hold only for small kernels.
    threads = 1024 if is_nvidia else 256 if is_desktop else 128
    return GpuTarget(
        language="opencl",
        family="desktop" if is_desktop else "mobile",
        compute_units=device.max_compute_units,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], threads),
        local_bytes=max(min(device.local_mem_size, 48 * 1024) - SPARE_LOCAL_BYTES, 0),
        architecture=version,
        extensions=extensions,
        image_pixels=device.image_max_buffer_size if is_adreno and device.image_support else 0,
        # NVIDIA's driver allocates more than it promises.
        allocation_bytes=UNLIMITED if is_nvidia else device.max_mem_alloc_size,
        parameter_bytes=device.max_parameter_size,
        is_cpu=not is_gpu(device),
        flushes_denormals=not device.single_fp_config & cl.device_fp_config.DENORM,
        multiplies_halves=bool(halves & cl.device_fp_config.ROUND_TO_NEAREST),
        hardware="adreno" if is_adreno else "mali" if is_mobile_gpu else "desktop",
        lacks=_lacks_of(device, extensions),
    )
