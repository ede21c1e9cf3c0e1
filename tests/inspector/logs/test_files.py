"""Files as people save them."""

import csv
import gzip
import io
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import UserError
from inspector.logs.files import json_records, stream
from inspector.logs.reader import ReadOptions, read_logs
from tests.harness import cli, report, write_lines

PROMPTS = ['Say "héllo", 世界;\nplease', "Second, with a comma", "[INST] third {x}"]
RECORDS = [{"prompt": prompt, "cache_salt": f"t{at}"} for at, prompt in enumerate(PROMPTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter, header=("prompt", "cache_salt")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in RECORDS)])
    return out.getvalue()


def read(tmp_path, data, name="log", **options):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_logs([str(tmp_path / name)], ReadOptions(**options))


def texts(log):
    return [request.prompt.text for request in log.requests]


SHAPES = {
    "lines": LINES,
    "blank lines": "\n \n" + LINES.replace("}\n", "}\n\n\t\n"),
    "no last newline": LINES.rstrip(),
    "run together": LINES.replace("}\n", "}"),
    "trailing commas": LINES.replace("}\n", "},\n"),
    "pretty": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array": json.dumps(RECORDS),
    "pretty array": json.dumps(RECORDS, indent=4),
    "other case": LINES.replace('"prompt"', '"PROMPT"').replace("cache_salt", "cacheSalt"),
    "csv": table(","),
    "semicolons": table(";", (" Prompt", "Cache Salt ")),
    "tabs": table("\t"),
    "a title with a column's name": "Export;Text;2026\nPrompt;;\n" + table(";"),
    "title rows": "Exported prompts;\n;\n" + table(";") + ";\n",
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_encoding_reads_alike(shape, saved, tmp_path):
    log = read(tmp_path, SAVED[saved](SHAPES[shape]))
    assert [{"prompt": r.prompt.text, "cache_salt": r.salt} for r in log.requests] == RECORDS
    assert log.skipped == []


@pytest.mark.parametrize("shape", ["lines", "pretty", "array", "pretty array", "csv"])
def test_records_may_straddle_reads(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_HEAD_CHARS", 37)
    text = SHAPES[shape].replace("Second", "long " * 400)
    assert texts(read(tmp_path, text)) == [prompt.replace("Second", "long " * 400) for prompt in PROMPTS]


def test_a_text_file_is_one_prompt_a_line_whatever_they_begin_with(tmp_path):
    lines = ["[INST] hello [/INST]", '"Quoted" words', "text", "{curly}", "12 apples, please"]
    assert texts(read(tmp_path, "\n".join(lines) + "\n\n")) == lines


def test_bare_json_strings_are_prompts(tmp_path):
    assert texts(read(tmp_path, "\n".join(map(json.dumps, PROMPTS)))) == PROMPTS


def test_a_table_of_one_column_keeps_its_commas(tmp_path):
    assert texts(read(tmp_path, 'prompt\nOne, two\n"Three\nfour"\n')) == ["One, two", "Three\nfour"]


def test_field_names_a_csv_column(tmp_path):
    with pytest.raises(UserError, match="--field"):
        read(tmp_path, "id,question\n1,Why?\n", "log.csv")
    assert texts(read(tmp_path, "id,question\n1,Why?\n", "log.csv", field="Question")) == ["Why?"]


def test_a_csv_from_pandas_has_python_cells(tmp_path):
    [request] = read(tmp_path, ",messages\n0,\"[{'role': 'user', 'content': 'Hi'}]\"\n").requests
    assert request.prompt.messages[0]["content"] == "Hi"


GOOD = '{"prompt": "good"}\n'


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (b'{"prompt": "cut sho\n', "cut short"),
        (b'{"messages": [\n', "Not valid JSON"),
        (b"Traceback (most recent call last):\n", "Not valid JSON"),
        (b"404 not found\n", "Not valid JSON"),
        (b'{\n  "prompt": oops,\n  "more": {\n  }\n}\n', "runs to line 6"),
        (b'{"prompt": "caf\xe9"}\n', "0xe9 is not UTF-8"),
        (b'{"prompt": "a", "Prompt": "b"}\n', "twice"),
        (b'{"prompt": "a", "x": ' + b"[" * 150 + b"]" * 150 + b"}\n", "deeper than the limit of 100"),
        (b'{"prompt": "a", "x": ' + b"[" * 100_000 + b"\n", "deeper than the limit of 100"),
        (b'{"prompt_token_ids": [' + b"9" * 5000 + b"]}\n", "too many digits"),
        (b"null\n", "must be an object"),
        (b"\0\0\0\n", "Not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_costs_only_itself(bad, words, tmp_path):
    log = read(tmp_path, GOOD.encode() + bad + GOOD.encode() * 2, "log.jsonl")
    [skip] = log.skipped
    assert (texts(log), skip.place.line) == (["good"] * 3, 2)
    assert words in skip.reason
    assert log.requests[1].place.line == 2 + bad.count(b"\n")


def test_a_bad_element_of_a_pretty_array_costs_only_itself(tmp_path):
    log = read(tmp_path, SHAPES["pretty array"].replace('"t1"', "oops"))
    assert (texts(log), [skip.place.line for skip in log.skipped]) == (PROMPTS[::2], [6])


def test_a_csv_row_with_too_many_cells_is_not_guessed_at(tmp_path):
    log = read(tmp_path, "id,prompt\n1,fine\n2,not, quoted\n")
    assert (texts(log), log.skipped[0].place.line) == (["fine"], 3)


def test_a_cut_gzip_gives_what_it_has_and_says_so(tmp_path):
    data = gzip.compress("".join(f'{{"prompt": "{number}"}}\n' for number in range(5000)).encode())
    log = read(tmp_path, data[: len(data) // 2])
    assert 1000 < len(log.requests) < 5000
    assert "cut short" in log.skipped[-1].reason


@pytest.mark.parametrize("name", ["log.jsonl", "log.txt"])
def test_a_record_past_the_size_limit_is_refused_and_the_rest_read(name, tmp_path, monkeypatch):
    for module in (stream, json_records):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 5000)
    lines = ["good", "x" * 2_000_000, "good"]
    log = read(tmp_path, "\n".join(map(json.dumps if name == "log.jsonl" else str, lines)), name)
    assert (texts(log), [skip.reason for skip in log.skipped]) == (["good"] * 2, [stream.TOO_LARGE])


def test_a_million_token_prompt_works(tmp_path):
    record = {"prompt_token_ids": list(range(1_000_001))}
    assert report(write_lines(tmp_path / "log.jsonl", [record, record]))["cached_tokens"] == 1_000_000


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (b"[]", "empty"),
        (b'{"a": 1}\n', "No record could be used"),
        (b'{"event": {"payload": {"messages": []}}}\n', "--field event.payload"),
        (b'2026-01-01 10:00:00,123 INFO app: {"messages": []}\n', "--format text"),
        (b'{"log":"INFO 01-01 00:00:01 Received request a: prompt: 1"}\n', "Docker"),
        (pickle.dumps(RECORDS), "pickle"),
        (b"PK\x03\x04", "zip"),
        (b"\x7fELF\0\0", "binary"),
    ],
)
def test_a_log_with_nothing_usable_is_an_error(data, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(tmp_path, data)


def test_standard_input_and_several_files_make_one_log(tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [{"prompt_token_ids": list(range(40))}])
    summary = report(other, "-", input=gzip.compress(other.read_bytes()))
    assert (summary["cached_tokens"], summary["inputs"][1]) == (32, {"file": "standard input", "formats": {"plain": 1}})


def test_strict_exits_2_on_a_skipped_record(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [{"prompt_token_ids": [1]}, "oops"])
    assert cli("analyze", log).exit_code == 0
    result = cli("analyze", log, "--strict")
    assert (result.exit_code, "log.jsonl:2" in result.stderr) == (2, True)


KEYS = """prompt messages role content type text tools function name tool_calls input output request response body
choices message usage system conversations from value turns hash_ids input_length timestamp model cache_salt
prompt_token_ids chat_template_kwargs instructions url traj source parameters arguments max_tokens reasoning"""
WORDS = st.sampled_from(
    ["user", "assistant", "system", "tool", "text", "tool_use", "tool_result", "image", "", "\ud800"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=4), min_size=1, max_size=8))
def test_any_record_gives_a_result_or_a_message(tmp_path_factory, records):
    log = write_lines(tmp_path_factory.getbasetemp() / "any.jsonl", [{"prompt_token_ids": [1]}, *records])
    try:
        read = read_logs([str(log)])
    except UserError as error:
        assert "--block-size" in str(error)
    else:
        assert {item.place.line for item in (*read.requests, *read.skipped)} == set(range(1, len(records) + 2))
