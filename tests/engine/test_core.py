import gzip
import json

import pytest

from engine import events as ev
from engine.config import EngineConfig
from engine.errors import WorkError
from tests.harness import DATA, AuditRunner, Harness

PREFIX = list(range(100, 112))


@pytest.fixture
def make(tokenizer):
    def make(context_length=10_000, script=(), **options):
        config = EngineConfig(**{"block_size": 4, "num_blocks": 32, **options})
        runner = AuditRunner(config, context_length, script)
        harness = Harness(config, runner, tokenizer)
        harness.runner = runner
        return harness

    return make


def test_a_hit_skips_the_prefill_of_its_blocks(make):
    h = make()
    h.run([*PREFIX, 1, 2])
    assert h.run([*PREFIX, 3, 4, 5]).cached_tokens == 12
    assert h.runner.computed == 14 + 3


def test_a_prompt_that_ends_on_a_block_edge_computes_its_last_block_again(make):
    h = make()
    h.run(PREFIX)
    assert h.run(PREFIX).cached_tokens == 8


def test_requests_admitted_together_share_blocks(make):
    h = make()
    first, second = h.submit([*PREFIX, 1], max_tokens=3), h.submit([*PREFIX, 2], max_tokens=3)
    h.engine.step()
    assert second.table[:3] == first.table[:3]
    assert sorted(h.engine.pool.refcounts().values()) == [1, 1, 2, 2, 2]
    assert h.runner.computed == 13 + 1


def test_tenants_hit_only_their_own_blocks(make):
    h = make()
    salts = [None, "a", "b", "a", "", None]
    assert [h.run([*PREFIX, 1], salt).cached_tokens for salt in salts] == [0, 0, 0, 12, 12, 12]


def test_sampling_parameters_do_not_change_keys(make):
    h = make()
    h.run([*PREFIX, 1])
    assert h.run([*PREFIX, 1], temperature=0.9, top_p=0.5, seed=3, max_tokens=2, stop=("x",)).cached_tokens == 12


def test_generated_blocks_are_cached_but_for_the_last_token(make):
    h = make()
    reply = h.run(PREFIX, max_tokens=8).output_ids
    assert h.run([*PREFIX, *reply, 1]).cached_tokens == 16


def test_a_long_prompt_is_prefilled_in_chunks_while_another_decodes(make):
    h = make(max_batch_tokens=8)
    short = h.submit([1, 2], max_tokens=20)
    long = h.submit(range(200, 240))
    for _ in range(5):
        h.engine.step()
    assert (len(short.output_ids), long.status, h.runner.computed) == (5, "prefill", 40)


def test_a_request_waits_until_the_pool_has_room(make):
    h = make(num_blocks=4)
    first, second = h.submit(range(200, 210), max_tokens=3), h.submit(range(300, 310))
    h.engine.step()
    assert (first.status, second.status) == ("decoding", "queued")
    h.drain()
    assert (first.status, second.status) == ("length", "length")


def test_the_newest_request_is_preempted_and_still_gives_the_same_reply(make):
    h = make(num_blocks=6)
    h.submit(range(200, 208), max_tokens=12)
    second = h.submit(range(301, 309), max_tokens=12)
    h.drain()
    assert {event.request for event in h.of_kind(ev.RequestPreempted)} == {second.id}
    assert second.output_ids == make().run(range(301, 309), max_tokens=12).output_ids
    assert h.view.cached_tokens == 0


def test_cancelling_frees_blocks_and_keeps_them_cached(make):
    h = make(max_running=1)
    running, waiting = h.submit([*PREFIX, 1], max_tokens=50), h.submit([5, 6])
    h.engine.step()
    for request in (waiting.id, running.id, 999):
        h.engine.cancel(request)
    h.engine.flush()
    assert (running.status, waiting.status, h.engine.pool.refcounts()) == ("cancelled", "cancelled", {})
    assert h.run([*PREFIX, 2]).cached_tokens == 12


def test_clearing_forgets_even_the_blocks_of_a_running_request(make):
    h = make()
    running = h.submit([*PREFIX, 1], max_tokens=10)
    h.engine.step()
    h.engine.pool.clear()
    assert h.run([*PREFIX, 2]).cached_tokens == 0
    assert len(running.output_ids) == 10
    # Its later blocks would hang from keys that are gone, and take room that nothing can hit.
    assert [event.request for event in h.of_kind(ev.BlocksStored)].count(running.id) == 1


def test_a_failed_step_takes_its_keys_back(make):
    h = make()
    h.run([*PREFIX[:4], 1])
    h.runner.fail_next = True
    failed = h.run([*PREFIX, 1])
    assert (failed.status, failed.message) == ("error", "The model's step failed: out of memory")
    assert h.run([*PREFIX, 1]).cached_tokens == 4


def test_a_device_error_stops_the_engine_and_ends_every_request(make):
    def dead(_chunks):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with TORCH_USE_CUDA_DSA")

    h = make(max_running=1)
    running, waiting = h.submit([*PREFIX, 1], max_tokens=9), h.submit([5, 6])
    h.engine.step()
    working, h.runner.run = h.runner.run, dead
    with pytest.raises(WorkError, match=r"has stopped: CUDA error: an illegal memory access was encountered\. Start"):
        h.engine.step()
    assert (running.status, waiting.status, h.engine.busy) == ("error", "error", False)
    h.runner.run = working
    with pytest.raises(WorkError, match="has stopped"):
        h.run([1, 2])


@pytest.mark.parametrize(
    ("tokens", "sampling", "words"),
    [
        ([], {}, "empty"),
        ([1] * 201, {}, "past the model's context of 200"),
        ([1] * 129, {}, "--num-blocks 33"),
        ([1, 50_000], {}, "outside the model's vocabulary"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 0.0}, "top_p"),
        ([1], {"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_is_served(make, tokens, sampling, words):
    h = make(context_length=200)
    bad = h.submit(tokens, **sampling)
    assert bad.status == "refused"
    assert words in bad.message
    assert h.run([1, 2]).status == "length"


@pytest.mark.parametrize(("limits", "words"), [({"context_length": 16}, "context"), ({"num_blocks": 4}, "pool")])
def test_a_reply_ends_at_the_context_or_the_pool(make, limits, words):
    prompt = make(**limits).run(PREFIX, max_tokens=100)
    assert (prompt.status, len(prompt.output_ids)) == ("length", 5)
    assert words in prompt.message


@pytest.mark.parametrize(
    ("sampling", "reply", "status"),
    [
        ({"stop": ("o thr",)}, "one tw", "stop"),
        ({"stop": ("four", " two")}, "one", "stop"),
        ({"stop": ("three!",), "max_tokens": 3}, "one two three", "length"),
        ({"ignore_eos": False}, "one two three", "stop"),
        ({}, "one two three four", "length"),
    ],
)
def test_stop_conditions(make, tokenizer, sampling, reply, status):
    script = tokenizer.encode("one two three<|im_end|> four", add_special_tokens=False)
    prompt = make(script=script).run([5], **{"max_tokens": len(script), **sampling})
    assert (prompt.reply, prompt.status) == (reply, status)


def test_a_stop_token_ends_the_reply(make):
    assert make(script=[300, 301, 302]).run([5], max_tokens=9, stop_token_ids=(301,)).output_ids == (300, 301)


@pytest.mark.parametrize("name", ["exact_repeats", "multi_turn", "salted_tenants", "shared_system"])
def test_the_engine_with_chunked_prefill_hits_what_vllm_hits(make, name):
    expected = json.loads((DATA / "parity" / f"{name}.expected.json").read_text())
    h = make(block_size=expected["block_size"], num_blocks=expected["usable_blocks"], max_batch_tokens=100)
    h.runner.run = lambda chunks: [0 for chunk in chunks if chunk.samples]
    with gzip.open(DATA / "parity" / f"{name}.jsonl.gz") as lines:
        cached = [h.run(r["prompt_token_ids"], r.get("cache_salt")).cached_tokens for r in map(json.loads, lines)]
    assert cached == expected["cached_tokens"]


def test_a_prompt_takes_one_step_alone_and_512_tokens_a_step_beside_a_running_reply(make):
    h = make(block_size=16, num_blocks=400)
    h.runner.run = lambda chunks: steps.append(sum(c.end - c.start for c in chunks)) or [7 for c in chunks if c.samples]
    steps = []
    h.submit(range(1000, 2500), max_tokens=5)
    h.engine.step()
    h.run(range(3000, 4500))
    assert steps == [1500, 512, 512, 479, 1]
