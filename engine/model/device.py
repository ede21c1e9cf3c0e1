"""Choosing the device and dtype, and measuring the memory there."""

from pathlib import Path

import psutil
import torch

from engine.errors import UserError


def _available() -> dict[str, int]:
    """Devices by type, in order of preference."""
    return {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}


def pick_device(name: str) -> torch.device:
    available = _available()
    if name == "auto":
        return torch.device(next(kind for kind, count in available.items() if count))
    kind, _, index = name.partition(":")
    if kind not in available or not (index or "0").isdecimal():
        raise UserError(f"Unknown device '{name}'. Pass --device auto, cpu, mps, cuda or cuda:N.")
    if int(index or 0) >= available[kind]:
        raise UserError(
            f"The device '{name}' is not available: torch {torch.__version__} sees {available[kind]} {kind} "
            "devices. Pass --device auto or --device cpu."
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    # In a container the host's figure says nothing of the limit that gets this process killed.
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return available
    return min(available, max(limit - psutil.Process().memory_info().rss, 0))
