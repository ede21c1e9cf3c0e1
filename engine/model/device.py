"""Choosing the device and dtype, what suits that device, and its memory."""

import gc
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from engine.errors import UserError, first_line
from engine.model.architectures import OVERFLOW_IN_FLOAT16

# Ampere. A T4 is 7.5, and a V100 7.0.
_FIRST_WITH_BFLOAT16 = (8, 0)


class Tuning(NamedTuple):
    """What a step does differently by device. Any of these runs on any device, which is how a CPU tests them all."""

    # Whether rows are cheap and launches are not. Then batches are padded to a few shapes, and sequences that share
    # blocks stay apart, as one group would keep only a few of a card's multiprocessors busy.
    is_gpu: bool
    # Whether torch attends under `causal_lower_right` without a mask. Elsewhere it builds one for each call.
    has_causal_kernel: bool
    # The most KV that a decoding batch copies at once: about what the device moves in the time of a batch's launches.
    # The CPU's is measured, and the others are estimates.
    batch_bytes: int


TUNINGS = {
    "cpu": Tuning(is_gpu=False, has_causal_kernel=False, batch_bytes=2**20),
    "cuda": Tuning(is_gpu=True, has_causal_kernel=True, batch_bytes=2**28),
    "mps": Tuning(is_gpu=True, has_causal_kernel=False, batch_bytes=2**24),
}


def _available() -> dict[str, int]:
    """Devices by type, in order of preference."""
    # A card can be counted and still be unusable, as with a driver that is too old for this torch.
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"cuda": cards, "mps": int(torch.backends.mps.is_available()), "cpu": 1}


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


def pick_dtype(name: str, device: torch.device, model_type: str = "") -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if device.type != "cuda":
        return torch.float32
    # Not `is_bf16_supported`, which counts slow emulation, and asks the current device rather than this one.
    if torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16:
        return torch.bfloat16
    return torch.float32 if model_type in OVERFLOW_IN_FLOAT16 else torch.float16


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        try:
            return torch.cuda.mem_get_info(device)[0]
        except RuntimeError as error:
            # The first use of a card: it may be too full to take a process, or its driver may be too old.
            raise UserError(f"Cannot use {device}: {first_line(error)}. Pass another --device.") from error
    available = psutil.virtual_memory().available
    # In a container the host's figure says nothing of the limit that gets this process killed.
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return available
    return min(available, max(limit - psutil.Process().memory_info().rss, 0))


def release_memory(device: torch.device) -> None:
    """Gives back what torch keeps for reuse. Libraries such as cuBLAS allocate beside torch, and cannot reach that."""
    # A failed step's tensors may be held by a cycle through its traceback.
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
