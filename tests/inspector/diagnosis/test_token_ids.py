"""A log of token ids is diagnosed by its tokens, or by their text where the tokenizer is named."""

import random

import pytest

from engine.defaults import DEFAULT_MODEL
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path
from inspector.prompts.encoder import Encoder, TextOptions
from tests.harness import report, write_lines

RNG = random.Random(0)


def ids(count):
    return RNG.choices(range(1000, 40_000), k=count)


STABLE, PARTS, STREAM = ids(400), [ids(120) for _ in range(4)], ids(3000)
FAULTS = {
    "volatile_value": [[*STABLE[:5], *ids(3), *STABLE[5:], *ids(20)] for _ in range(12)],
    "content_moved": [ids(60) + STABLE for _ in range(12)],
    "unstable_order": [[token for part in RNG.sample(PARTS, 4) for token in part] + ids(20) for _ in range(12)],
    "history_rewritten": [STABLE[:20] + STREAM[start : start + 600] for start in range(0, 1200, 100)],
}


def log_of(folder, prompts):
    return write_lines(folder / "log.jsonl", [{"prompt_token_ids": list(prompt)} for prompt in prompts])


@pytest.mark.parametrize("kind", FAULTS)
def test_with_no_tokenizer_only_what_the_tokens_did_is_named(kind, tmp_path):
    [finding] = report(log_of(tmp_path, FAULTS[kind]))["findings"]
    assert (finding["kind"], finding["where"], finding["hit_rate_after_fix"]) == (kind, "prompt_token_ids", None)
    assert "tokens" in finding["title"]
    assert all(quote.startswith("ids ") for quote in finding["evidence"])


def test_the_digits_of_an_id_mean_nothing(tmp_path):
    def findings(rename):
        found = report(log_of(tmp_path, [map(rename, prompt) for prompt in FAULTS["volatile_value"]]))["findings"]
        return [(finding["title"], finding["lost_tokens"]) for finding in found]

    assert findings(lambda token: token % 997) == findings(lambda token: 1_700_000_000 + token % 997) != []


def test_new_questions_after_one_prefix_are_healthy(tmp_path):
    assert report(log_of(tmp_path, [STABLE + ids(80) + STABLE[:20] for _ in range(12)]))["findings"] == []


def test_with_their_tokenizer_the_text_is_named_and_the_fix_replayed(tmp_path):
    prompts = Encoder(TextOptions()).encode_all(read_logs([str(sample_path("clock_first"))]).requests)
    log, fixed = log_of(tmp_path, [prompt.ids for prompt in prompts]), tmp_path / "fixed.jsonl"
    [finding] = report(log, "--model", DEFAULT_MODEL, "--block-size", 16, "--write-fixed", fixed)["findings"]
    assert (finding["title"], "«09:41:07»" in finding["evidence"][0]) == ("A clock changes before stable text", True)
    assert report(fixed)["hit_rate"] == finding["hit_rate_after_fix"] > 0.7
