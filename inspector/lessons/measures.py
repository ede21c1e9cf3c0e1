"""Comparisons of runs, and how lessons write them."""

import math
from collections.abc import Sequence
from typing import Any

from inspector.lessons.lab import Lab, Run

# Two computations of the same float32 tensor differ by less than this. A real difference is a thousand times more.
ROUNDING = 1e-3


def gap(a: Any, b: Any) -> float:
    """The largest difference between two tensors."""
    return float(abs(a - b).max())


def number(value: float) -> str:
    return "0" if not value else f"{value:.1f}" if value >= 0.1 else f"{value:.7f}".rstrip("0").rstrip(".")


def hit_rate(runs: Sequence[Run]) -> float:
    return sum(run.cached_tokens for run in runs) / sum(run.num_tokens for run in runs)


def outputs_table(lab: Lab, runs: dict[str, Run]) -> list[list[str]]:
    """Each run's logits and reply, compared with the first run, which is the correct control."""
    control, rows = next(iter(runs.values())), []
    for name, run in runs.items():
        odds = math.e ** (run.logits - run.logits.max())
        pairs = ((int(token), odds[token] / odds.sum()) for token in odds.argsort()[:-3:-1])
        likeliest = " ".join(f"{lab.tokenizer.decode([token]).strip(' ')} {share:.0%}" for token, share in pairs)
        rows.append([name, number(gap(run.logits, control.logits)), likeliest, run.reply.strip() or "(nothing)"])
    return [["", "logits off by", "first token", "reply"], *rows]
