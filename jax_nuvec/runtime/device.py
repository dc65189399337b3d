"""The facts about a GPU that plans depend on."""

from dataclasses import dataclass, replace

import jax


@dataclass(frozen=True)
class Device:
    name: str
    architecture: int
    """The compute capability without its point: 90 for Hopper."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    runs_on: int | None = None
    """The architecture to compile for, if another card stands in for this one."""

    @property
    def starts_kernels_early(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.architecture >= 90

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """On one SM, which keeps 1 KB of its shared memory for each block."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)


TARGETS = {
    "sm_80": Device("A100", 80, 108, 166_912),
    "sm_86": Device("A40", 86, 84, 101_376),
    "sm_89": Device("L40S", 89, 142, 101_376),
    "sm_90": Device("H100", 90, 132, 232_448),
}


def attached_device() -> Device | None:
    """The NVIDIA GPU that JAX computes on by default, if there is one. Starts the back end."""
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    if getattr(jax.config.jax_default_device, "platform", None) == gpu.platform:
        gpu = jax.config.jax_default_device
    architecture = int(gpu.compute_capability.replace(".", ""))
    return Device(gpu.device_kind, architecture, gpu.core_count, gpu.shared_memory_per_block_optin)


def device_to_plan_for(target: str | None, *, exporting: bool) -> Device:
    if target is None:
        return attached_device() or TARGETS["sm_90"]
    device = TARGETS[target]
    if exporting or (attached := attached_device()) is None:
        return device
    shared_bytes = min(device.shared_bytes, attached.shared_bytes)
    return replace(device, shared_bytes=shared_bytes, runs_on=attached.architecture)
