"""How much memory is left, and how much a run has used."""

import sys
from contextlib import suppress
from pathlib import Path

import torch

# A step's pictures, their gradients and its tile lists, with room to spare.
STEP_BYTES_PER_PIXEL = 250
# A container's limit, its use, and the line of its statistics that counts droppable file cache.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def free_bytes(device: torch.device, limit: int = 0) -> int:
    """What this process can still allocate on `device`, if it may use `limit` bytes in all."""
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    else:
        import psutil

        used = psutil.Process().memory_info().rss
        free = min([psutil.virtual_memory().available, *_free_under_process_limits()])
    return max(0, min(free, limit - used) if limit else free)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    # Linux's ru_maxrss starts at the peak of the process that started this one.
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _free_under_process_limits() -> list[int]:
    if sys.platform != "linux":
        return []
    import psutil

    process, found = psutil.Process(), []
    address_space = process.rlimit(psutil.RLIMIT_AS)[0]
    if address_space != psutil.RLIM_INFINITY:
        found.append(address_space - process.memory_info().vms)
    own_groups = {""}
    with suppress(OSError):
        own_groups |= {
            line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().splitlines()
        }
    # A limit may sit on the process's own group or on any above it, as under Slurm.
    groups = {
        level
        for own in own_groups
        for level in (Path(own.lstrip("/")), *Path(own.lstrip("/")).parents)
    }
    for root, limit, usage, droppable in _CGROUPS:
        for folder in (root / group for group in groups):
            with suppress(OSError, ValueError, KeyError):
                statistics = dict(
                    line.split() for line in (folder / "memory.stat").read_text().splitlines()
                )
                used = int((folder / usage).read_text()) - int(statistics[droppable])
                found.append(int((folder / limit).read_text()) - used)
    return found
