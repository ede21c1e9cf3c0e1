import math
import random
from collections import Counter

import pytest
import torch

from engine.config import EngineConfig
from engine.model.loader import load_runner
from engine.model.sampler import Draw, choose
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
    rng, rows = random.Random(0), 40_000
    draws = [Draw(row, temperature, top_p, rng.getrandbits(63)) for row in range(rows)]
    counts = Counter(choose(LOGITS.expand(rows, -1), draws).tolist())
    assert [counts[token] / rows for token in range(4)] == pytest.approx(shares, abs=0.008)
    assert [token in counts for token in range(4)] == [share > 0 for share in shares]


def test_a_long_tail_of_unlikely_tokens_gets_its_share():
    rng, logits = random.Random(0), torch.full((2000, 5001), 0.2 / 5000).log()
    logits[:, 77] = math.log(0.8)
    tokens = choose(logits, [Draw(row, 1.0, 1.0, rng.getrandbits(63)) for row in range(2000)])
    tail = tokens[tokens != 77]
    assert (len(tail) / 2000, float(tail.float().mean())) == pytest.approx((0.2, 2500), rel=0.12)
    assert len(tail.unique()) > 0.9 * len(tail)


def test_rounding_in_the_logits_seldom_changes_a_draw():
    rng = random.Random(0)
    torch.manual_seed(0)
    logits, draws = torch.randn(300, 5000), [Draw(row, 1.0, 1.0, rng.getrandbits(63)) for row in range(300)]
    assert (choose(logits, draws) != choose(logits.bfloat16(), draws)).sum() <= 6


def test_a_seed_gives_the_same_reply_alone_or_in_a_batch(tiny_model, tokenizer):
    config = EngineConfig(model=tiny_model, device="cpu")
    h = Harness(config, load_runner(config), tokenizer)
    sampling = {"max_tokens": 6, "temperature": 0.1, "top_p": 0.9}
    alone = h.run(range(20), seed=7, **sampling)
    other, again = h.submit(range(20), seed=8, **sampling), h.submit(range(20), seed=7, **sampling)
    h.drain()
    assert again.output_ids == alone.output_ids != other.output_ids


def test_each_row_of_a_mixed_batch_gets_the_token_that_it_gets_alone():
    rng = random.Random(0)
    torch.manual_seed(0)
    logits = torch.randn(40, 5003).bfloat16() * 3
    settings = {row: (rng.uniform(0.1, 2), rng.choice([1.0, 0.9, 0.3]), rng.getrandbits(63)) for row in range(0, 40, 2)}
    together = choose(logits, [Draw(row, *own) for row, own in settings.items()]).tolist()
    alone = [int(choose(logits[[row]], [Draw(0, *settings[row])] if row in settings else [])) for row in range(40)]
    assert together == alone != logits.argmax(-1).tolist()
    assert together[1::2] == logits.argmax(-1).tolist()[1::2]


@pytest.mark.parametrize("top_p", [1e-60, 1.0])
@pytest.mark.parametrize("temperature", [1e-5, 1.0, 1e300])
def test_extreme_settings_never_give_an_impossible_token(temperature, top_p):
    logits = torch.tensor([-torch.inf, 2.0, 1.0, -torch.inf]).expand(50, -1)
    assert set(choose(logits, [Draw(row, temperature, top_p, row) for row in range(50)]).tolist()) <= {1, 2}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_overflow_fail_the_request_and_name_the_way_out(temperature, tiny_model, tokenizer):
    config = EngineConfig(model=tiny_model, device="cpu", dtype="float16")
    runner = load_runner(config)
    runner._model.model.norm.weight.data.fill_(60_000)
    prompt = Harness(config, runner, tokenizer).run(range(20), temperature=temperature)
    assert (prompt.status, prompt.output_ids) == ("error", ())
    assert prompt.message == "The model's logits are not finite in float16. Pass --dtype float32."
