"""Files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import re

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from engine.errors import UserError
from inspector.logs.files import json_records, stream
from inspector.logs.reader import read_logs
from inspector.logs.records import ReadOptions
from tests.harness import cli, per_request, report, write_lines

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
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "rotated while open": lambda text: bytes(100_000) + text.encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_encoding_reads_alike(shape, saved, tmp_path):
    log = read(tmp_path, SAVED[saved](SHAPES[shape]))
    # In a table, a line ending inside a prompt is saved as it is, and is part of that prompt.
    ending = "\r\n" if saved == "crlf" and log.inputs[0].formats == {"csv": 3} else "\n"
    assert [(r.prompt.text, r.salt) for r in log.requests] == [
        (r["prompt"].replace("\n", ending), r["cache_salt"]) for r in RECORDS
    ]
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


def test_a_python_cell_that_cannot_be_evaluated_costs_only_its_row(tmp_path):
    log = read(tmp_path, f"prompt_token_ids\n[1]\n{10**400}+1j\n")
    assert (len(log.requests), [skip.place.line for skip in log.skipped]) == (1, [3])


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
        (b'{"event": {"payload": {"prompt": "Hi"}}}\n', "--field event.payload"),
        (b'2026-01-01 10:00:00,123 INFO app: {"messages": []}\n', "--format text"),
        (b'{"log":"INFO 01-01 00:00:01 Received request a: prompt: 1"}\n', "Docker"),
        (pickle.dumps(RECORDS), "pickle"),
        (b"PK\x03\x04", "zip"),
        (b"\x7fELF\0\0", "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary"),
        (b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "PDF"),
        (b"services:\n  web:\n    image: nginx\n", "YAML"),
        (b"<!DOCTYPE html>\n<p>Hello</p>\n", "web page"),
        (b"import os\n\ndef main():\n    print(os.sep)\n", "source code"),
        (b'2026-01-01T10:00:00.000Z {"schemaType": "Log"}\n', "program's log"),
        (b'10.0.0.1 - - [01/Jan/2026:10:00:00] "POST /v1/chat HTTP/1.1" 200\n', "program's log"),
        (b"[server]\nport = 80\n", "settings"),
        (b"PAR1\x15\x04 and no more", "Parquet file that is damaged"),
        (b'{"prompt": ""}\n', "every prompt is empty"),
    ],
)
def test_a_log_with_nothing_usable_is_an_error(data, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(tmp_path, data)


def test_prompts_that_resemble_another_format_are_still_prompts(tmp_path):
    for lines in (["PAR1 is a gene.", "BM is not"], ["Q: Why?", "Q: How?"], ["<p>Tidy this</p>"], ["BZh9 what?"]):
        assert texts(read(tmp_path, "\n".join(lines))) == lines


def test_text_under_another_ending_is_prompts_only_if_the_user_says_so(tmp_path):
    with pytest.raises(UserError, match=r"Markdown.*--format text"):
        read(tmp_path, "Some notes.\n", "notes.md")
    assert texts(read(tmp_path, "Some notes.\n", "notes.md", format="text")) == ["Some notes."]


@pytest.mark.parametrize(
    ("records", "path"),
    [
        ([{"id": 1, "question": "Why is it so?"}], "question"),
        ([{"calls": [{"prompt": "a"}, {"prompt": "b"}]}], "calls"),
        ([{"event": {"body": {"messages": 7}}}], None),
        ([{"a": {"prompt": "one"}}, {"b": {"prompt": "two"}}], None),
        ([{"name": "a package", "version": "1"}], None),
    ],
)
def test_a_field_is_hinted_at_only_if_it_works(records, path, tmp_path):
    log = write_lines(tmp_path / "log.jsonl", records)
    result = cli("analyze", log)
    assert (result.exit_code, re.findall(r"--field (\S*)\.", result.stderr)) == (2, [path] if path else [])
    assert not path or not read_logs([str(log)], ReadOptions(field=path)).skipped


def test_a_table_with_a_space_after_each_comma(tmp_path):
    log = read(tmp_path, 'id, prompt, cache_salt\n1, "One, two", a\n2, Three, b\n')
    assert [(r.prompt.text, r.salt) for r in log.requests] == [("One, two", "a"), ("Three", "b")]
    assert texts(read(tmp_path, "id,prompt\n1, indented\n")) == [" indented"]


def test_a_spreadsheets_date_numbers_are_dates(tmp_path):
    clean = read(tmp_path, "timestamp,prompt\n2026-01-02T12:00:00,a\n2026-01-02T06:00:00,b\n")
    numbers = read(tmp_path, "timestamp,prompt\n46024.5,a\n46024.25,b\n")
    assert [r.time for r in numbers.requests] == [r.time for r in clean.requests]
    assert "date numbers" in numbers.requests[0].caveats[0].text


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_refusal_quotes_no_prompt_under_redact(name, tmp_path):
    (tmp_path / name).write_text("1,the secret plan\n" if name == "log.csv" else '{"the secret plan": 1}\n')
    assert "secret" in cli("analyze", tmp_path / name).output
    for command in (["analyze", tmp_path / name], ["explain", tmp_path / name, 0]):
        result = cli(*command, "--redact")
        assert (result.exit_code, "secret" in result.output) == (2, False)


@pytest.mark.parametrize(
    "data", ['{"prompt": "a b"}\n{"prompt": ""}\n{"messages": []}\n', "id,prompt\n1,a b\n2,\n3,\n"]
)
def test_empty_prompts_are_counted_and_a_gate_is_still_judged(data, tmp_path):
    (log := tmp_path / "log").write_text(data)
    assert [line["prompt_tokens"] for line in per_request(tmp_path, log, "--fail-under", 0)] == [2, 0, 0]
    assert (report(log)["requests"], cli("analyze", log, "--fail-under", "50%").exit_code) == (3, 1)


def test_bad_records_past_the_first_hundred_are_only_counted(tmp_path):
    summary = report(write_lines(tmp_path / "log.jsonl", [{"prompt_token_ids": [1]}, *["{oops}"] * 250]))
    assert (len(summary["skipped"]), summary["skipped_records"]) == (100, 250)
    assert "250 records were skipped" in summary["verdict"]


@pytest.mark.parametrize("blank", [b" ", b"\n", b" \r\n"])
def test_endless_blank_space_is_refused_at_a_stated_limit(blank, tmp_path):
    with pytest.raises(UserError, match="limit of 1 MiB"):
        read(tmp_path, gzip.compress(GOOD.encode() + blank * 1_100_000))


def test_parquet_reads_as_the_same_records_in_json(tmp_path):
    def chat(argument):
        schema = {"properties": {argument: {"type": "string"}}}
        return {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f", "parameters": schema}]}

    records = [{**chat("a"), "timestamp": 1_700_000_000_000_000_001}, {**chat("b"), "timestamp": 1_600_000_000 * 10**9}]
    table = pyarrow.Table.from_pylist(records)
    parquet.write_table(table.set_column(2, "timestamp", table["timestamp"].cast("timestamp[ns]")), tmp_path / "log")
    logs = read_logs([str(tmp_path / "log")]), read_logs([str(write_lines(tmp_path / "log.jsonl", records))])
    assert [(r.prompt, r.time) for r in logs[0].requests] == [(r.prompt, r.time) for r in logs[1].requests]


def test_parquet_times_that_python_cannot_hold_do_not_cost_the_file(tmp_path):
    times = {"date": pyarrow.array([2**30], pyarrow.date32()), "took": pyarrow.array([1001], pyarrow.duration("ns"))}
    parquet.write_table(pyarrow.table({"prompt": ["a"], **times}), tmp_path / "log")
    assert texts(read_logs([str(tmp_path / "log")])) == ["a"]


def test_a_folders_logs_are_read_and_its_other_files_counted(tmp_path):
    (tmp_path / "day 2").mkdir()
    files = {
        "a.jsonl": GOOD.encode(),
        "day 2/b.json.gz": gzip.compress(GOOD.encode()),
        "day 2/cut.json.gz": b"\x1f\x8b\x08 damaged",
        "README.txt": b"These are logs.\n",
        "package.json": b'{"name": "tool"}',
        "names.json": b'["a", "b"]',
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0",
        ".a.jsonl.swp": GOOD.encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    summary = report(tmp_path)
    assert (summary["requests"], summary["files_passed_over"]) == (2, 5)
    assert [skip["file"] for skip in summary["skipped"]] == [str(tmp_path / "day 2/cut.json.gz")]
    assert report(tmp_path / "**" / "b.*")["requests"] == 1
    assert "would overwrite" in cli("analyze", tmp_path, "--per-request", tmp_path / "a.jsonl").stderr
    assert "No file matches" in cli("analyze", tmp_path / "*.csv").stderr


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
        assert "--block-size" in str(error) or "no format that we know" in str(error)
    else:
        assert {item.place.line for item in (*read.requests, *read.promptless, *read.skipped)} == set(
            range(1, len(records) + 2)
        )


ODD_LINES = {
    "none": b"",
    "blank": b"\n",
    "cut": b'{"type": "user", "message": "cut sh\n',
    "two on a line": b'{"type": "user"} {"type": "user"}\n',
    "carriage return": b'{"type":\r"user"}\r\n',
    "no UTF-8": b'{"type": "user", "toolUseResult": "\xff"}\n',
    "half a character": b'{"type": "user", "toolUseResult": "\\ud83d"}\n',
    "numbers": b'{"type": "user", "a": [1e-400, -0.0, 0.1, 123456789012345678901234567890], "a": 1e999}\n',
    "too many digits": b'{"type": "user", "a": ' + b"1" * 5000 + b"}\n",
    "deep": b'{"type": "user", "a": ' + b"[" * 99 + b"1" + b"]" * 99 + b"}\n",
    "too deep": b'{"type": "user", "a": ' + b"[" * 100 + b"]" * 100 + b"}\n",
    "far too deep": b'{"type": "user", "a": ' + b"[" * 50_000 + b"]" * 50_000 + b"}\n",
    "padding": b"\0" * 10 + b"\n",
}


@pytest.mark.parametrize("odd", ODD_LINES)
def test_an_exports_lines_are_read_as_the_careful_parser_reads_them(odd, tmp_path):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 2000}
    replies = ({"role": "assistant", "id": f"msg_{n}", "usage": usage} for n in range(2))
    first, last = (json.dumps({"type": "assistant", "sessionId": "s", "message": reply}).encode() for reply in replies)
    (path := tmp_path / "session.jsonl").write_bytes(first + b"\n" + ODD_LINES[odd] + last)
    quick, careful = (read_logs([str(path)], ReadOptions(name)) for name in (None, "claude-code"))
    assert (quick.promptless, quick.skipped) == (careful.promptless, careful.skipped)
    assert len(quick.promptless) == 2
    assert bool(quick.skipped) == (odd in ("cut", "no UTF-8", "padding") or "too" in odd)


def test_a_copy_is_told_from_files_that_only_begin_alike(tmp_path):
    for name, question in zip("abcd", ("Why?", "How?", "Who?", "Why?"), strict=True):
        write_lines(tmp_path / f"{name}.jsonl", [{"prompt": "A long start. " * 500}, {"prompt": question}])
    assert [given.passed_over for given in read_logs([str(tmp_path)]).inputs] == [{}, {}, {}, {"repeated call": 2}]
