"""Choosing the next token of every sequence at once, with one wait for the device."""

from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from engine.errors import RequestError
from engine.generation import Generation

# Below this the division overflows, and the choice is the greedy one anyway.
_GREEDY_BELOW = 1e-5
# The likeliest token's weight. The weights of 2**22 tokens still fit in 64 bits.
_FULL_WEIGHT = 2.0**40


class Draw(Struct, frozen=True):
    """What one row of logits is sampled with."""

    row: int
    temperature: float
    top_p: float
    # From the sequence's own generator on the host, so that a seed means the same on every device and in any batch.
    uniform: float


def sample(logits: Tensor, sequences: Sequence[Generation]) -> list[int]:
    """One token for each row of logits."""
    draws = [
        Draw(row, sequence.sampling.temperature, sequence.sampling.top_p, sequence.rng.random())
        for row, sequence in enumerate(sequences)
        if sequence.sampling.temperature >= _GREEDY_BELOW
    ]
    tokens: list[int] = choose(logits, draws).tolist()
    if -1 in tokens:
        dtype = str(logits.dtype).removeprefix("torch.")
        way_out = "Its weights may be damaged" if dtype == "float32" else "Pass --dtype float32"
        raise RequestError(f"The model's logits are not finite in {dtype}. {way_out}.")
    return tokens


def choose(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Rows without a draw get their likeliest token. A row whose logits overflowed gets -1."""
    highest, tokens = logits.max(-1)
    if draws:
        rows = torch.tensor([draw.row for draw in draws], device=logits.device)
        settings = torch.tensor([(draw.temperature, draw.top_p, draw.uniform) for draw in draws], device=logits.device)
        tokens.index_copy_(0, rows, _drawn(logits.index_select(0, rows), *settings.split(1, dim=1)))
    return tokens.masked_fill_(~highest.isfinite(), -1)


def _drawn(logits: Tensor, temperature: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """In each row, the token at `uniform` in the cumulative distribution."""
    ordered, tokens = logits.float().sort(descending=True, stable=True)
    # Whole numbers, as the order in which a device adds floats depends on the batch, and so would their sum.
    weights = ((ordered - ordered[:, :1]) / temperature).exp_().nan_to_num_(0).mul_(_FULL_WEIGHT).long()
    cumulative = weights.cumsum(1)

    def reaching(share: Tensor, total: Tensor) -> Tensor:
        return torch.searchsorted(cumulative, torch.minimum((share * total).long(), total))

    # The nucleus ends with the first token at which the total reaches top_p.
    nucleus = cumulative.gather(1, reaching(top_p, cumulative[:, -1:]))
    return tokens.gather(1, reaching(uniform, nucleus))[:, 0]
