"""Choosing the next token of every sequence at once, with one wait for the device.

Each token gets its own Gumbel noise, and the highest score wins. Logits differ by rounding from one batch to another,
and that changes the winner only if two scores nearly tie. A draw from the cumulative distribution would change far
more often, as every earlier token's rounding moves its boundaries.
"""

import struct
from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from engine.errors import RequestError
from engine.generation import Generation

# Below this the division overflows, and the choice is the greedy one anyway.
_GREEDY_BELOW = 1e-5
# Above this a temperature is infinite in float32, and the choice is uniform anyway.
_HOTTEST = 1e30
# The likeliest token's weight. The weights of 2**22 tokens still fit in 64 bits.
_FULL_WEIGHT = 2.0**40
# The constants of the SplitMix64 generator, as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_PACKING = struct.Struct("qqff")


class Draw(Struct, frozen=True):
    """What one row of logits is sampled with."""

    row: int
    temperature: float
    top_p: float
    # From the sequence's own generator on the host, so that a seed means the same on every device and in any batch.
    key: int


def sample(logits: Tensor, sequences: Sequence[Generation]) -> list[int]:
    """One token for each row of logits."""
    return checked_tokens(logits, draws_for(sequences))


def draws_for(sequences: Sequence[Generation]) -> list[Draw]:
    return [
        Draw(row, sequence.sampling.temperature, sequence.sampling.top_p, sequence.rng.getrandbits(63))
        for row, sequence in enumerate(sequences)
        if sequence.sampling.temperature >= _GREEDY_BELOW
    ]


def packed(draws: Sequence[Draw], room: int = 0) -> bytes:
    """As three 64-bit numbers each, for a step's buffer of inputs. Zeros fill it up to `room` draws."""
    own = b"".join(_PACKING.pack(draw.row, draw.key, min(draw.temperature, _HOTTEST), draw.top_p) for draw in draws)
    return own.ljust(room * _PACKING.size, b"\0")


def checked_tokens(logits: Tensor, draws: Sequence[Draw], sent: Tensor | None = None) -> list[int]:
    tokens: list[int] = choose(logits, draws, sent).tolist()
    if -1 in tokens:
        dtype = str(logits.dtype).removeprefix("torch.")
        way_out = "Its weights may be damaged" if dtype == "float32" else "Pass --dtype float32"
        raise RequestError(f"The model's logits are not finite in {dtype}. {way_out}.")
    return tokens


def choose(logits: Tensor, draws: Sequence[Draw], sent: Tensor | None = None) -> Tensor:
    """Rows without a draw get their likeliest token. A row whose logits overflowed gets -1.

    `sent` begins with the `packed` draws, if they are on the device already.
    """
    highest, tokens = logits.max(-1)
    if draws:
        if sent is None:
            sent = torch.frombuffer(bytearray(packed(draws)), dtype=torch.int64).to(logits.device)
        settings = sent[: 3 * len(draws)].view(-1, 3)
        rows, keys = settings[:, 0], settings[:, 1]
        temperature, top_p = settings.view(torch.float32)[:, 4:].split(1, dim=1)
        scores = (logits.index_select(0, rows).float() - highest[rows, None].float()) / temperature
        if any(draw.top_p < 1 for draw in draws):
            scores.masked_fill_((scores < _least_in_nucleus(scores, top_p)) & (top_p < 1), -torch.inf)
        tokens.index_copy_(0, rows, (scores + _gumbel_noise(keys, logits.shape[1])).argmax(1))
    return tokens.masked_fill_(~highest.isfinite(), -1)


def _least_in_nucleus(scores: Tensor, top_p: Tensor) -> Tensor:
    """In each row, the score of the first token at which the likeliest ones reach `top_p` together."""
    ordered = scores.sort(descending=True).values
    # Whole numbers, as the order in which a device adds floats depends on the batch, and so would their sum.
    cumulative = ordered.exp().nan_to_num_(0).mul_(_FULL_WEIGHT).long().cumsum(1)
    total = cumulative[:, -1:]
    return ordered.gather(1, torch.searchsorted(cumulative, torch.minimum((top_p * total).long(), total)))


def _gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """A hash of each key and token. torch's generators would need a call for each row, and differ between devices."""
    bits = keys[:, None] + torch.arange(vocab_size, device=keys.device) * _STRIDE
    for shift, factor in _MIXING:
        # The mask undoes the sign that a shift carries in.
        bits = (bits ^ (bits >> shift) & (2 ** (64 - shift) - 1)) * factor
    # The top 62 bits, kept strictly between 0 and 1. Small values decide the winner, and floats are finest there.
    uniform = (((bits >> 2) & (2**62 - 1)) + 1).float().mul_(2.0**-62).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
