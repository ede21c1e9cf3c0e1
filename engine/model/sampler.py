"""Choosing the next token."""

from torch import Tensor

from engine.generation import Generation

# Below this the division overflows, and the choice is the greedy one anyway.
_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, sequences: list[Generation]) -> list[int]:
    """One token for each row of logits."""
    tokens = logits.argmax(-1)
    for row, sequence in enumerate(sequences):
        params = sequence.sampling
        if params.temperature >= _GREEDY_BELOW:
            tokens[row] = draw(logits[row], params.temperature, params.top_p, sequence.rng.random())
    return tokens.tolist()


def draw(logits: Tensor, temperature: float, top_p: float, uniform: float) -> Tensor:
    """The token at `uniform` in the cumulative distribution. Seeds so mean the same on every device."""
    probabilities, tokens = (logits.float() / temperature).softmax(-1).sort(descending=True, stable=True)
    cumulative = probabilities.cumsum(0)
    # The nucleus ends with the first token at which the total reaches top_p.
    last = (cumulative < top_p * cumulative[-1]).sum()
    return tokens[(cumulative < uniform * cumulative[last]).sum()]
