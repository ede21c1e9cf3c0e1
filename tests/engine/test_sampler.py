from collections import Counter

import pytest
import torch

from engine.config import EngineConfig
from engine.model.loader import load_runner
from engine.model.sampler import draw
from tests.harness import Harness

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (1.0, 1.0, [0.1, 0.5, 0.15, 0.25]),
        (1.0, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1.0, 0.01, [0, 1, 0, 0]),
        (0.5, 1.0, [p * p / 0.345 for p in (0.1, 0.5, 0.15, 0.25)]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_p, shares):
    counts = Counter(int(draw(LOGITS, temperature, top_p, (step + 0.5) / 500)) for step in range(500))
    assert [counts[token] / 500 for token in range(4)] == pytest.approx(shares, abs=0.004)


def test_a_seed_gives_the_same_reply_alone_or_in_a_batch(tiny_model, tokenizer):
    config = EngineConfig(model=tiny_model, device="cpu")
    h = Harness(config, load_runner(config), tokenizer)
    sampling = {"max_tokens": 6, "temperature": 0.1, "top_p": 0.9}
    alone = h.run(range(20), seed=7, **sampling)
    other, again = h.submit(range(20), seed=8, **sampling), h.submit(range(20), seed=7, **sampling)
    h.drain()
    assert again.output_ids == alone.output_ids != other.output_ids
