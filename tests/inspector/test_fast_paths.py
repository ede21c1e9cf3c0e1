"""Each shortcut of `analyze` against the plain way."""

import gc
import json
import random
import sys
from array import array
from collections import Counter
from itertools import chain, groupby, takewhile

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN

from engine.cache.spec import CacheSpec
from engine.errors import RequestError
from engine.text import words
from engine.text.chat import Chat
from engine.text.segments import safe_cuts
from engine.text.shared import SharedDict, shared
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from engine.text.word_table import WordTable
from inspector.analysis.radix_hits import radix_hits
from inspector.analysis.reuse import reuse_of
from inspector.analysis.run import with_keys
from inspector.analysis.shared_prefixes import SharedPrefix, most_shared
from inspector.config.choice import choose_cache
from inspector.config.settings import Settings
from inspector.diagnosis import document, windows
from inspector.diagnosis.document import keys_and_sizes, pieces
from inspector.diagnosis.excerpt import shared_start
from inspector.diagnosis.windows import repeated_tokens
from inspector.logs.formats import plain_chat
from inspector.logs.reader import read_logs
from inspector.logs.records import ReadOptions, read_plain
from inspector.logs.request import Request, Tokens
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.keys import KeyMaker
from inspector.predict.replay import shares, totals
from inspector.prompts.prefix_index import shared_ids
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.packing import packed, unpacked_all
from tests.harness import BLOCK_KINDS, per_request, report, write_lines
from tests.inspector.test_scale import chats
from tests.traffic import Writer, chat, system, user

ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("<r>", special=True, rstrip=True),
    AddedToken("<l>", special=True, lstrip=True),
    AddedToken("<w>", special=True, single_word=True),
    AddedToken("[in]", special=True),
    AddedToken("x[i", normalized=False),
    AddedToken("ab", normalized=True),
]
BITS = [token.content for token in ADDED] + [
    "<|im_start|>",
    "<|im_end|>",
    " ",
    "  ",
    "\n",
    "x",
    "a",
    "b",
    "é",
    "harbour",
    "日本",
    "<",
    "7",
]


def trained(pre_tokenizer, normalizer=None, added=ADDED, texts=()):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="?"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator(
        [Writer().text(30), " ".join(BITS), *texts], trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    )
    backend.add_tokens(added)
    return Tokenizer("made", TokenizerSpec(backend.to_str(), {}, {}, None))


@pytest.mark.parametrize("kind", ["real", "first", "always", "prepend", "bytes"])
def test_cutting_at_special_tokens_gives_the_same_ids(kind, tokenizer):
    if kind == "prepend":
        tokenizer = trained(None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))
    elif kind != "real":
        bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer = trained(bytes_ if kind == "bytes" else pre_tokenizers.Metaspace(prepend_scheme=kind))
    rng = random.Random(0)
    texts = ["".join(rng.choices(BITS, k=rng.randint(1, 14))) for _ in range(1500)]
    parts = tokenizer.segments.encode(texts)
    assert [[at for part in own for at in part] for own in parts] == tokenizer.encode_batch(
        texts, add_special_tokens=False
    )
    assert max(map(len, parts)) > 2


def byte_level(*patterns, behavior="isolated"):
    splits = [pre_tokenizers.Split(tokenizers.Regex(p), behavior, invert=behavior == "removed") for p in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def shuffled_branches(seed):
    return "|".join([*Writer(seed).shuffled(words._BRANCHES[:-1]), r"\s+"])


STEADY = [AddedToken("<s>", special=True), AddedToken("<l>", special=True, lstrip=True), AddedToken("   ")]
SPLITTERS = {
    "gpt-2": (pre_tokenizers.ByteLevel(add_prefix_space=True), None, STEADY, True),
    "digits": (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]), None, [], True),
    "qwen": (byte_level(QWEN), normalizers.NFC(), STEADY, True),
    "inverted": (byte_level(QWEN, behavior="removed"), None, STEADY, True),
    **{f"mixed {n}": (byte_level(r"\p{N}{1,3}", shuffled_branches(n)), None, STEADY, True) for n in range(4)},
    "phrases": (byte_level(r"\p{L}+ \p{L}+|\s+"), None, [], False),
    "no cut at spaces": (byte_level(r"\p{N}"), None, [], False),
    "sentencepiece": (pre_tokenizers.Metaspace(split=False), None, [], False),
    "stripping": (byte_level(QWEN), normalizers.Strip(), [], False),
    "takes a space": (byte_level(QWEN), None, [AddedToken("<r>", special=True, rstrip=True)], False),
    "holds a space": (byte_level(QWEN), None, [AddedToken("a b")], False),
}


@pytest.mark.parametrize("kind", ["real", *SPLITTERS])
def test_cutting_at_words_gives_the_same_ids_and_is_done_only_where_it_must(kind, tokenizer, monkeypatch):
    monkeypatch.setattr("engine.text.segments._LONG", 9)
    monkeypatch.setattr("engine.text.word_table._MOST_HELD", 20_000)
    monkeypatch.setattr("engine.text.word_table._SLOT_BITS", 6)
    rng, cuts = random.Random(0), True
    bits = [
        *BITS,
        *[" "] * 12,
        *"\t\r\xa0\u3000\x1c\u0301./'X\0\x7f",
        "'s",
        "123",
        "本。",
        "の，",
        "。",
        "हिन्दी",
        "👩‍👧",
    ]
    texts = ["".join(rng.choices(bits, k=rng.randint(1, 25))) for _ in range(1500)]
    if kind != "real":
        *setup, cuts = SPLITTERS[kind]
        tokenizer = trained(*setup, texts)
    parts = [own for at in range(0, len(texts), 100) for own in tokenizer.segments.encode(texts[at : at + 100])]
    whole = tokenizer.encode_batch(texts, add_special_tokens=False)
    assert [list(chain(*own)) for own in parts] == whole
    assert bool(words.safe_word_cuts(tokenizer._backend)) == cuts


@pytest.mark.parametrize("start", [Writer().text(200), "请用中文回答，语气要礼貌。" * 800], ids=["words", "clauses"])
def test_raw_prompts_that_begin_alike_share_their_ids(start, tokenizer):
    first, second = tokenizer.segments.encode([start + " One.", start + " Two."])
    assert [a is b for a, b in zip(first, second, strict=True)] == [True] * (len(first) - 1) + [False]
    assert len(first) > 3


def test_words_are_learned_while_a_profiler_holds_earlier_frames():
    table, frames = WordTable(lambda words: [[len(word)] for word in words]), []
    sys.setprofile(lambda frame, *_: frames.append(frame))
    try:
        found = [list(*table.encode([text])) for text in ("a bc", "def a")]
    finally:
        sys.setprofile(None)
    assert found == [[1, 3], [3, 2]]


def test_texts_that_end_alike_give_the_same_ids(tokenizer):
    rng, ends = random.Random(0), [Writer().text(20), "请用中文回答，语气要礼貌。" * 60, "if a:\n    b  = 1 \n" * 60]
    for _ in range(20):
        texts = [
            "".join(rng.choices(BITS, k=rng.randint(0, 40))) + rng.choice(ends)[rng.randrange(9) :] for _ in range(9)
        ]
        parts = tokenizer.segments.encode(texts)
        assert [list(chain(*own)) for own in parts] == tokenizer.encode_batch(texts, add_special_tokens=False)


def test_no_cut_is_made_at_a_token_that_depends_on_what_is_before_it():
    assert safe_cuts(ADDED) == ["<s>", "<r>"]


@pytest.mark.parametrize("size", [1, 3, 16])
def test_keys_in_runs_and_the_unlimited_cache_equal_the_plain_ones(size, monkeypatch):
    monkeypatch.setattr("inspector.predict.blocks.token_tree._RECENT_BYTES", 300)
    rng = random.Random(size)
    parts = [array("I", rng.choices([1, 2], k=rng.randint(1, 20))) for _ in range(5)]
    prompts = []
    for index in range(200):
        own, request = (
            tuple(rng.choices(parts, k=rng.randint(1, 5))),
            Request(Tokens(()), index=index, salt=rng.choice([None, "a"])),
        )
        prompts.append(TokenizedRequest(request, own, sum(map(len, own)), rng.choice([array("I"), parts[0]]), "m"))
    unlimited = CacheSpec(size)
    jobs = list(map(KeyMaker(Deployment(unlimited)).of, prompts))
    pairs = set()
    for job in jobs:
        plain = job.prompt.chain(size)
        plain.extend(job.prompt.output_ids)
        keys = job.keys(size)
        pairs.update(zip(keys, plain.keys, strict=True))
        assert [keys[at] for at in range(len(keys))][1:-1] == list(keys[1:-1])
    assert len(pairs) == len({quick for quick, _ in pairs}) == len({hashed for _, hashed in pairs})
    for kind in BLOCK_KINDS.values():
        assert list(shares(jobs, Deployment(CacheSpec(size, 10**6, kind)), None)) == list(
            shares(jobs, Deployment(unlimited), None)
        )


@pytest.mark.parametrize("chained", [True, False])
def test_a_traces_own_ids_tell_the_same_blocks_apart_as_hashes_do(chained):
    rng, names, maker, pairs = random.Random(0), {}, KeyMaker(Deployment(CacheSpec(8))), set()
    for index in range(400):
        ids = rng.choices(range(4), k=rng.randint(0, 6))
        if chained:
            ids = [names.setdefault(tuple(ids[: at + 1]), len(names)) for at in range(len(ids))]
        request = Request(Tokens(()), index=index, salt=rng.choice([None, "a"]))
        prompt = TokenizedRequest(request, (array("I", ids),), 8 * len(ids) + 1, array("I"), "m", 8)
        pairs.update(zip(maker.of(prompt).keys(8), prompt.chain(8).keys, strict=True))
    assert len(pairs) == len({quick for quick, _ in pairs}) == len({hashed for _, hashed in pairs}) > 400


def test_a_log_holds_each_distinct_message_and_tool_set_once(tmp_path):
    def tools(**properties):
        return [{"name": "f", "parameters": properties}]

    variants = [tools(a=1, b=2), tools(a=1, b=2), tools(b=2, a=1), tools(a=True, b=2)]
    log = write_lines(tmp_path / "log.jsonl", [chat(system("s"), user(str(t)), tools=t) for t in variants])
    chats = [request.prompt for request in read_logs([str(log)]).requests]
    assert [own.tools is chats[0].tools for own in chats] == [True, True, False, False]
    assert len({id(message) for own in chats for message in own.messages}) == 4


@pytest.mark.parametrize("odd", ["\ud83d", 10**30])
def test_what_msgpack_cannot_hold_is_shared_too(odd, tmp_path):
    records = [chat(system("s"), user("u"), tools=[{"name": "f", "parameters": {"a": one}}]) for one in (odd, odd, 1)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    chats = [request.prompt for request in read_logs([str(log)]).requests]
    assert [own.tools is chats[0].tools for own in chats] == [True, True, False]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n"])
def test_a_file_that_is_cut_in_blocks_keeps_its_line_numbers(ending, tmp_path, monkeypatch):
    monkeypatch.setattr("inspector.logs.files.pieces.PIECE_CHARS", 700)
    monkeypatch.setattr("inspector.logs.files.stream._HEAD_CHARS", 100)
    monkeypatch.setattr("inspector.logs.files.stream._BLOCK_CHARS", 131)
    rng = random.Random(0)
    endings = rng.choices(["\n", ending], k=300)
    text = "".join(json.dumps({"prompt": f"é{at} " * rng.randint(1, 9)}) + end for at, end in enumerate(endings))
    (log := tmp_path / "log.jsonl").write_bytes(text.encode())
    lines = [at for at, line in enumerate(text.splitlines(), 1) if line]
    assert [request.place.line for request in read_logs([str(log)]).requests] == lines


def test_the_quick_tests_of_text_agree_with_the_plain_ones():
    rng = random.Random(0)
    bits = [*"ab:]> \t\n\x1c\x1f", "é", "\u2003", "<|end|>", "[/INST]", "\nAnswer:", "assistant", "x" * 30]
    cues = 0
    for _ in range(3000):
        start, *ends = ("".join(rng.choices(bits, k=rng.randrange(8))) for _ in range(3))
        a, b = (start + end for end in ends)
        assert shared_start(a, b) == len(list(takewhile(bool, map(str.__eq__, a, b))))
        assert document.squeeze(a) == "".join(a.split())
        cue = document._CUE.search(a, max(len(a) - 200, 0))
        assert document.split_cue(a)[1] == (cue[0] if cue else "")
        cues += bool(cue)
    assert cues > 300


def test_repeats_found_by_a_few_searches_are_those_found_by_hashes():
    rng, answered = random.Random(0), Counter()
    for _ in range(1500):
        values = range(rng.choice([2, 3, 300, 70_000]))
        other, own = array("I", rng.choices(values, k=150)), array("I", rng.choices(values, k=rng.randrange(50)))
        for start in rng.sample(range(100), rng.randint(0, 2)):
            own.extend([*other[start : start + rng.randrange(90)], *rng.choices(values, k=rng.randrange(20))])
        if len(own) >= 16 and (found := windows._searched_runs(own.tobytes(), other.tobytes())) is not None:
            assert found == windows._hashed_runs(own, other)
            answered[len(found)] += 1
    assert min(answered[0], answered[1]) > 50


def test_packing_by_fields_gives_back_each_value_with_its_type():
    rng = random.Random(0)
    prompts = [Tokens((1,)), Tokens((1, 2), "text"), Chat((user("a"),))]
    for _ in range(200):
        values = [rng.sample([None, 0, False, 1, True, 1.0, "a"], rng.randint(1, 3)) for _ in range(2)]
        kinds = rng.sample(prompts, rng.randint(1, 3))
        requests = [
            Request(rng.choice(kinds), time=rng.choice(values[0]), user=rng.choice(values[1]))
            for _ in range(rng.randrange(6))
        ]
        assert repr(unpacked_all(packed(requests, [*requests, None]))) == repr([requests, [*requests, None]])


def test_shared_ids_are_those_found_one_by_one():
    rng = random.Random(0)
    for _ in range(500):
        a = array("I", rng.choices(range(70_000), k=rng.randrange(400)))
        at = rng.randint(0, len(a))
        b = a[:at] + array("I", [id_ ^ 1 << rng.randrange(32) for id_ in a[at : at + rng.randrange(3)]])
        assert shared_ids(a, b) == shared_ids(b, a) == at


def test_plain_sentences_are_cut_as_any_others():
    rng = random.Random(0)
    bits = [*"ab.?!  ", ". ", "word ", "\n", "é", "x" * 120]
    for text in ("".join(rng.choices(bits, k=rng.randrange(12))) for _ in range(3000)):
        assert keys_and_sizes(text) == [(piece.key, piece.size) for piece in pieces(text)]


def test_a_text_that_goes_on_from_the_one_before_gives_the_same_ids(tokenizer, monkeypatch):
    monkeypatch.setattr("engine.text.segments._LONG", 9)
    rng, texts = random.Random(0), [""]
    for _ in range(600):
        kept = texts[-1][: len(texts[-1]) - rng.choice([0, 0, 1, 5, 30, 200])][:400]
        texts.append(kept + "".join(rng.choices(BITS, k=rng.randint(1, 8))))
    parts = tokenizer.segments.encode(texts)
    assert [list(chain(*own)) for own in parts] == tokenizer.encode_batch(texts, add_special_tokens=False)


@pytest.mark.parametrize("clock_from", [None, 1, 60])
def test_the_shortcuts_in_tokenizing_and_diagnosis_give_the_plain_report(clock_from, tmp_path, monkeypatch):
    log = write_lines(tmp_path / "log.jsonl", chats(150, clock_from))
    quick = report(log), per_request(tmp_path, log)
    monkeypatch.setattr("inspector.diagnosis.relatives.Histories.before", lambda *_: None)
    monkeypatch.setattr("engine.text.layouts.Layouts.framed", lambda *_: None)
    monkeypatch.setattr(
        "inspector.prompts.encoder.Encoder._tokenized",
        lambda own, texts: [(array("I", ids),) for ids in own.tokenizer.encode_batch(texts, add_special_tokens=False)],
    )
    assert quick == (report(log), per_request(tmp_path, log))
    assert bool(quick[0]["findings"]) == bool(clock_from)


def agent_calls(dialect):
    """Three agents at once. One drops its oldest turns, and some turns have a picture, a fault or a mark."""
    rng, write, talks = random.Random(0), Writer(), [[user(f"Task {n}")] for n in range(3)]
    tools = [{"name": name, "input_schema": {"results": 1, name: 2}} for name in ("read", "write")]
    for number in range(90):
        talk, call, text = talks[at := rng.randrange(3)], f"call_{number}", write.text(2)
        arguments = dict(rng.sample([("results", number % 2 or True), ("path", "é")], 2))
        result = rng.choice([text, text, [{"type": "image", "source": {"data": "AA"}}]])
        if dialect == "openai":
            function = {"name": "read", "arguments": json.dumps(arguments)}
            talk += [{"role": "assistant", "content": None, "toolCalls": [{"id": call, "function": function}]}]
            talk += [{"role": "tool", "tool_call_id": call, "content": result}]
        else:
            talk += [
                {"role": "assistant", "content": [{"type": "tool_use", "id": call, "name": "read", "input": arguments}]}
            ]
            talk += [user([{"type": "tool_result", "tool_use_id": call, "content": result}])]
        messages = [talk[0], *talk[1:][-6:]] if at == 0 else talk
        last = rng.choice([*[[]] * 8, [7], [None], [user([{"type": "text", "text": "Go on", "cache_control": {}}])]])
        body = {"messages": [*messages, *last], "tools": tools[:: -1 if number % 9 == 0 else 1], "model": "claude-x"}
        yield {"timestamp": number} | (body if number % 2 else {"request": body})


@pytest.mark.parametrize("cache", ["vllm", "anthropic"])
@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_a_history_that_is_handled_once_gives_the_plain_report(dialect, cache, tmp_path, monkeypatch):
    log, decoded = write_lines(tmp_path / "log.jsonl", agent_calls(dialect)), []
    options = "--cache", cache

    def everything():
        return repr(list(read_logs([str(log)]).requests)), report(log, *options), per_request(tmp_path, log, *options)

    monkeypatch.setattr("inspector.logs.files.json_records._LONG_LINE", 0)
    monkeypatch.setattr("inspector.logs.files.repeated_items.shared", lambda item: decoded.append(item) or shared(item))
    read_logs([str(log)])
    assert len(decoded) == len(set(map(repr, decoded))) > 180
    quick = everything()
    monkeypatch.setattr("inspector.logs.files.json_records._LONG_LINE", 10**9)
    monkeypatch.setattr(SharedDict, "_made_of_it", property(lambda _: {}, lambda *_: None))
    assert quick == everything()
    assert quick[1]["skipped"] and quick[1]["requests"] > 60


def test_a_byte_that_is_no_utf8_is_refused_even_in_a_value_that_another_replaces(tmp_path, monkeypatch):
    monkeypatch.setattr("inspector.logs.files.json_records._LONG_LINE", 0)
    line = json.dumps(chat(user("Hi"), tools=[])).encode()
    (log := tmp_path / "log.jsonl").write_bytes(line + b'\n{"tools": "\xff", ' + line[1:] + b"\n")
    assert ["not UTF-8" in one.reason for one in read_logs([str(log)]).skipped] == [True]


def test_a_template_reads_shared_arguments_as_any_dict():
    source = (
        "{% set a = messages[0].tool_calls[0].function.arguments %}{{ a }} {{ a.results }} {{ a | tojson(indent=0) }}"
    )
    call = {"function": {"name": "f", "arguments": {"results": 1}}}
    chat = Chat((shared({"role": "assistant", "tool_calls": [call]}),))
    rendered = [ChatTemplate("t", text, {}).render(chat) for text in (source, source.replace("indent=0", ""))]
    assert rendered == [f"{{'results': 1}} 1 {json.dumps({'results': 1}, indent=indent)}" for indent in (0, None)]


def test_plain_chats_and_traces_read_as_they_do_the_long_way(monkeypatch):
    rng = random.Random(0)
    usual = [{"role": role, "content": "text"} for role in ("user", "assistant")]
    odd = [system("s"), {"role": "Human", "content": "a"}, {"role": "user", "content": None}, {"role": []}, "text", 7]
    odd += [{"role": "user", "content": [{"type": "tool_result", "content": "r"}]}, {"role": "tool", "content": "r"}]
    extras = [{"model": "claude-x", "max_tokens": 5}, {"system": "s"}, {"system_prompt": "s"}, {"cache_salt": "a"}]
    extras += [
        {"cache_control": {"type": "ephemeral"}},
        {"response": "r"},
        {"stream": True},
        {"think": 1, "model": "m"},
    ]
    extras += [
        {"timestamp": float("nan")},
        {"timestamp": 1.5, "user": None},
        {"model": "m", "max_tokens": 3, "user": "u"},
    ]
    extras += [{"output_length": 7, "duration_ms": 5, "session_id": [1]}, {"seed": 1, "cache_salt": ["a", "b"]}]
    numbers = [0, 3, 1_790_000_000_000, -1, 2.5, "7", None, True, 10**30]
    keys = ("timestamp", "input_length", "output_length")
    records = [{key: rng.choice(numbers) for key in keys} | {"hash_ids": [1, 2]} for _ in range(500)]
    records += [
        {"messages": [rng.choice(usual if rng.random() < 0.85 else odd) for _ in range(rng.randint(1, 6))]}
        | (rng.choice(extras) if rng.random() < 0.5 else {})
        for _ in range(2000)
    ]

    def read_all():
        return [[str(r) if isinstance(r, Exception) else r for r in read_plain(one, ReadOptions())] for one in records]

    assert sum(bool(plain_chat.messages_of(record)) for record in records) > 400
    quick = read_all()
    monkeypatch.setattr("inspector.logs.formats.hash_trace.is_bare", lambda _: False)
    monkeypatch.setattr(plain_chat, "messages_of", lambda _: None)
    monkeypatch.setattr("inspector.logs.fields._USUAL_KEYS", frozenset())
    assert quick == read_all()


def test_a_radix_caches_hits_are_counted_as_the_cache_itself_has_them():
    rng = random.Random(0)
    for _ in range(300):
        size, replicas = rng.choice([1, 2, 3]), rng.choice([1, 1, 2])
        deployment = Deployment(CacheSpec(size, 20 // size + rng.randint(1, 30), BLOCK_KINDS["radix"]), replicas)
        maker, jobs = KeyMaker(deployment), []
        for index in range(40):
            ids, reply = (array("I", rng.choices([1, 1, 1, 2], k=rng.randint(*span))) for span in ((1, 14), (0, 5)))
            request = Request(Tokens(()), index=index, salt=rng.choice([None, "a"]), after_clear=rng.random() < 0.02)
            jobs.append(maker.of(TokenizedRequest(request, (ids,), len(ids), reply, "m")))
        assert (
            radix_hits(jobs, deployment, deployment.cache.num_blocks) * size == totals(jobs, deployment).cached_tokens
        )


def test_a_template_is_still_kept_from_pythons_insides():
    for expression in ("messages[0].__class__.__mro__", "messages[0].clear()", "loop._iterable.pop()"):
        source = "{% for message in messages %}{{ " + expression + " }}{% endfor %}"
        with pytest.raises(RequestError, match="unsafe"):
            ChatTemplate("t", source, {}).render(Chat((user("a"),)))


def test_the_most_shared_prefixes_are_those_found_block_by_block():
    rng = random.Random(0)
    for _ in range(100):
        maker, jobs = KeyMaker(Deployment(CacheSpec(2))), []
        for index in range(25):
            ids, reply = (array("I", rng.choices([1, 1, 1, 1, 2], k=rng.randint(1, most))) for most in (14, 5))
            jobs.append(maker.of(TokenizedRequest(Request(Tokens(()), index=index), (ids,), len(ids), reply, "m")))
        chains = [job.prompt.chain(2).keys for job in jobs]
        times, plain = Counter(chain(*chains)), {}
        for index, keys in enumerate(chains):
            for requests, run in groupby(range(len(keys)), key=lambda at, keys=keys: times[keys[at]]):
                first, *_, last = [*run] * 2
                plain.setdefault(keys[first], SharedPrefix(requests, last + 1, first, index))
        ranked = sorted(plain.values(), key=lambda p: -(p.blocks - p.inherited_blocks) * (p.requests - 1))
        best = reuse_of(jobs, Deployment(CacheSpec(2)))[1]
        assert most_shared(best, jobs, 2) == [prefix for prefix in ranked[:5] if prefix.requests > 1]


def test_repeats_found_by_hashes_are_those_found_by_comparing():
    rng = random.Random(0)
    for _ in range(60):
        other = rng.choices(range(50_000), k=120)
        own = []
        for start in rng.sample(range(100), 5):
            own += [*other[start : start + rng.randrange(40)], 50_001]
        runs = {tuple(other[at : at + 16]) for at in range(len(other) - 15)}
        covered = {n for at in range(len(own) - 15) if tuple(own[at : at + 16]) in runs for n in range(at, at + 16)}
        assert repeated_tokens(array("I", own), array("I", other)) == len(covered)


@pytest.mark.parametrize(
    "options", [{}, {"num_blocks": 200}, {"step_ms": 20}, {"cache": "llama.cpp"}, {"cache": "openai"}], ids=str
)
def test_a_replay_frees_its_cache_without_the_garbage_collector(options, tmp_path):
    """A command all but turns the collector off, and replays a log many times."""
    choice = choose_cache(Settings(**options), read_logs([str(write_lines(tmp_path / "log", chats(30)))]))
    keyed = list(with_keys(choice.encoder.encode_all(choice.log.requests), choice.setup, []))
    # The first replay imports modules, which leaves garbage.
    first = totals(keyed, choice.setup)
    gc.collect()
    gc.set_threshold(0)
    assert totals(keyed, choice.setup) == first
    assert gc.collect() == 0
