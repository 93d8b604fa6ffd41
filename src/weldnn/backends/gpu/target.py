"""What the compiler knows of a device."""

from __future__ import annotations

from dataclasses import dataclass

FAMILIES = ("desktop", "mobile")


@dataclass(frozen=True)
class GpuTarget:
    """`family` chooses the schedules: "desktop" ones use local memory, "mobile" ones never do."""

    language: str
    family: str
    compute_units: int
    # The limits of one work-group.
    max_threads: int
    local_bytes: int
    # NVIDIA's compute capability, such as 90, or else 0.
    architecture: int = 0
    # The OpenCL extensions of the device.
    extensions: frozenset[str] = frozenset()
    # How many 16-byte pixels of weights may go in an image, where images are faster than buffers.
    image_pixels: int = 0
    # Each pointer that a kernel takes slows its launch, so activations share one pool, and constants share
    # pools of up to this size. With 0 each has its own, which lets a checker see an access past its end.
    pool_bytes: int = 1 << 30
    # A CPU behind OpenCL, for which unrolled loops would only cost compile time.
    is_cpu: bool = False
    # OpenCL lets a device treat denormal numbers as zero.
    flushes_denormals: bool = False
    # Whether the user asked for float16 or bfloat16.
    reduces_precision: bool = False
    # What the device does not have or gets wrong, so that kernels must do without it:
    # - the keys of `dialects.OPENCL_WORKAROUNDS`;
    # - "exact_division", for correctly rounded division and square root.
    lacks: frozenset[str] = frozenset()

    @property
    def is_desktop(self) -> bool:
        return self.family == "desktop"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start, and fetch its weights, while the one before it still runs."""
        return self.language == "cuda" and self.architecture >= 90

    @property
    def builds_in_parallel(self) -> bool:
        return self.language == "cuda"

    @property
    def has_matrix_units(self) -> bool:
        return self.is_desktop and self.architecture >= 80
