"""The exported names. A release has promised what these tests use, so add to them and change none."""

import dataclasses
import gzip
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import engine
import inspector
from engine import LLM, PrefixCache, RequestError, UserError
from inspector import analyze
from tests.harness import DATA, read_lines, report


def test_every_exported_name_is_there():
    assert {"LLM", "Completion", "Lease", "PrefixCache", "RequestError", "UserError"} <= set(engine.__all__)
    assert {"Finding", "Report", "RequestResult", "SkippedRecord", "UserError", "analyze"} <= set(inspector.__all__)
    for package in (engine, inspector):
        assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
        assert not hasattr(package, "absent")


def test_the_example_runs(capsys, frees_models):
    runpy.run_path(str(Path(__file__).parents[1] / "docs" / "example.py"))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        "hit rate 0%",
        "volatile_value at messages[0].content; after the fix 74%",
        "cached 8, refcounts {0: 2, 1: 2, 2: 1, 3: 1}",
        "eviction order [1, 0]",
    ]
    assert (lines[4][:5], "Paris" in lines[4], lines[5][:6], "Tokyo" in lines[5]) == ("0 of ", True, "16 of ", True)


def test_analyze_gives_what_the_command_prints_for_files_and_for_records():
    path = DATA / "vllm_exchanges.jsonl"
    found = analyze(path, block_size=32, num_blocks=32)
    assert found.json == report(path, "--block-size", 32, "--num-blocks", 32)
    assert sum(request.cached_tokens for request in found.per_request) == found.cached_tokens > 0
    assert analyze(iter(read_lines(path)), block_size=32, num_blocks=32).per_request == found.per_request
    with path.open() as file:
        assert analyze(file, block_size=np.int64(32), num_blocks=32).per_request == found.per_request
    assert analyze([path, str(path)], replicas=2, router="sticky", cache="radix").requests == found.requests
    assert dataclasses.asdict(analyze("sample:clock_first", redact=True).findings[0])["evidence"] == ()


def test_a_bad_record_is_an_error_unless_skipping_is_asked_for():
    records = [{"prompt_token_ids": [1]}, {"nothing": 1}]
    with pytest.raises(UserError, match="records:2: No prompt"):
        analyze(records)
    assert [skip.line for skip in analyze(records, strict=False).skipped] == [2]


@pytest.mark.parametrize(
    ("log", "options", "words"),
    [
        ("absent.jsonl", {}, "Cannot read"),
        ("sample:absent", {}, "sample:tenants"),
        ([], {}, "empty"),
        ([{"prompt": ["1", "2"]}], {}, "numbers in quotes"),
        (None, {}, "not NoneType"),
        (["a", {"prompt": "b"}], {}, "not both"),
        ([{"prompt": object()}], {}, "JSON"),
        ("sample:tenants", {"block_size": 0}, "--block-size takes a whole number from 1"),
        ("sample:tenants", {"cache": "lru"}, "one of vllm"),
        ("sample:tenants", {"format": "xml"}, "format is 'xml'"),
    ],
)
def test_unusable_arguments_are_named(log, options, words):
    with pytest.raises(UserError, match=words):
        analyze(log, **options)


def test_the_prefix_cache_hits_as_vllm_does():
    expected = json.loads((DATA / "parity/salted_tenants.expected.json").read_text())
    cache, hits = PrefixCache(block_size=expected["block_size"], num_blocks=expected["usable_blocks"]), []
    for record in map(json.loads, gzip.decompress((DATA / "parity/salted_tenants.jsonl.gz").read_bytes()).splitlines()):
        ids, salt = record["prompt_token_ids"], record.get("cache_salt")
        hits.append(cache.lookup(ids, salt=salt))
        with cache.acquire(ids, salt=salt) as lease:
            assert lease.cached_tokens == hits[-1]
            lease.extend(record.get("output_token_ids", [])[:-1])
    assert (hits, cache.evictions > 0) == (expected["cached_tokens"], True)


def test_a_refused_lease_changes_nothing():
    cache = PrefixCache(block_size=2, num_blocks=3)
    lease = cache.acquire([1, 2, 3])
    for attempt in (lambda: cache.acquire([5] * 3), lambda: lease.extend([4] * 4), lambda: cache.acquire([-1])):
        with pytest.raises(RequestError):
            attempt()
    assert (lease.blocks, cache.refcounts()) == ((0, 1), {0: 1, 1: 1})
    lease.extend([4])
    lease.release()
    lease.release()
    assert (cache.lookup([1, 2, 3, 4, 5]), cache.eviction_order()) == (4, [1, 0])
    cache.clear()
    assert cache.lookup([1, 2, 3]) == 0


def test_the_model_hits_by_salt_and_goes_on_after_a_refusal_or_an_interrupt(tiny_model, monkeypatch):
    llm, ids = LLM(tiny_model, block_size=4, num_blocks=40, device="cpu", dtype="float32"), list(range(10, 23))
    first = llm.generate(ids, max_tokens=3, temperature=0.5, top_p=0.9, seed=1, stop="zzz")
    assert (first.cached_tokens, len(first.token_ids), first.finish_reason, first.ttft_ms > 0) == (0, 3, "length", True)
    for bad, words in ((" word" * 600, "context"), ([], "empty"), ([1.5], "Token ids"), ([{"content": "a"}], "role")):
        with pytest.raises(RequestError, match=words):
            llm.generate(bad)
    assert [llm.generate(ids, salt=salt).cached_tokens for salt in (None, "a")] == [12, 0]
    for options in ({"temperature": "1"}, {"stop": [1]}, {"salt": 5}, {"max_tokens": 2.5}):
        with pytest.raises(UserError):
            llm.generate(ids, **options)
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda _: llm.generate(ids, stop=None).token_ids, range(6)))
    assert replies == [llm.generate(ids).token_ids] * 6

    def interrupt(_):
        raise KeyboardInterrupt

    llm.clear_cache()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine._runner, "run", interrupt)
        llm.generate(ids)
    assert llm.generate(ids).cached_tokens == 0
