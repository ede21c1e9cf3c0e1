"""Says what a file that is no log looks like, for the message that refuses it."""

import re

_EXPORT = "Export the requests as JSON Lines, CSV or Parquet."
_OR_TEXT = "If each line really is a prompt, pass --format text."
_SAMPLE = 4096
# All but whitespace, a bell, a backspace and a terminal's escapes.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c\x1d]")

_BY_START = {
    re.compile(r"%!PS|\{\\rtf"): "a document",
    re.compile(r"\s*<(?:!doctype html|html)\b", re.IGNORECASE): "a web page",
    re.compile(r"\s*<(?:\?xml|svg)\b"): "XML",
    re.compile("#!/"): "a script",
    re.compile(r"version https://git-lfs"): "a Git LFS pointer, which `git lfs pull` replaces with its file",
}
_LOG_LINES = (
    r""".*?(?:[{,] ?["'](?:messages|prompt)["']: |\d:\d\d\S* \W*(?:INFO|DEBUG|WARN)|level=\w+ )""",
    # JSON after a time or a name; syslog; a web server's access log; server-sent events.
    r'\S+ +\{"\w+": ?',
    r"\w{3} [ \d]\d \d\d:\d\d:\d\d \S+ \S+: ",
    r'.{0,120}\b(?:GET|POST) +"?/',
    r"(?:data|event): ",
)
# Most lines of such a file match the first pattern, and at least one matches the second.
_BY_LINES = {
    "a program's log, in no format that is read here. Extract each request as a line of JSON": (
        "|".join(_LOG_LINES),
        "",
    ),
    "a list of packages": (r"[\w.\[\]-]+ ?[=<>~]=|#", r"[\w.\[\]-]+ ?[=<>~]="),
    "a Dockerfile": (r"[A-Z]{3,10} |\s|#", r"FROM [\w./:-]+(?: AS \w+)?$"),
    "source code": (
        r"\s*(?:(?:import|from|def|class|return|const|let|function|package|#include) |.*[;{}(),:\]]$|\w+ = )",
        r"(?:import [\w.]+$|from [\w.]+ import |def \w+\(|class \w+[(:]|function \w+\(|#include )",
    ),
    # A file of prompts may begin each with a speaker's name, but nests nothing.
    "YAML": (r"\s*(?:- |#|[\w.-]+:(?: |$))|---$| {2}", r"(?:- )?[\w.-]+:(?: [|>][+-]?)?$|---$|- [\w.-]+: "),
    "a settings file": (r"\s*(?:\[[\w. -]+\]$|[#;]|[\w.-]+ ?= ?\S)", r"\[[\w. -]+\]$|[A-Z_]+="),
}


def binary_kind(first: bytes, head: str) -> str | None:
    """`first` and `head` are the file's beginning, as bytes and as text."""
    sample = head[:_SAMPLE]
    if first.startswith(b"\x80"):
        return f"a pickle or another binary format. A pickle can run code, so none is loaded. {_EXPORT}"
    if first.startswith(b"PK\x03\x04"):
        return "a zip archive or a spreadsheet. Unpack it, or save it as CSV."
    if first[257:262] == b"ustar":
        return "a tar archive. Unpack it, and pass the folder."
    if first.startswith(b"%PDF-"):
        return f"a binary file (PDF), and no log. {_EXPORT}"
    # In compressed or random bytes, a tenth are control characters.
    if 50 * len(_CONTROL.findall(sample)) > len(sample):
        return f"a binary file, and no log. {_EXPORT}"
    return None


def text_kind(head: str, lines: list[str]) -> str | None:
    """`lines` are the first that are not blank."""
    for start, kind in _BY_START.items():
        if start.match(head):
            return f"{kind}. {_OR_TEXT}"
    lines = [line[:2000].rstrip() for line in lines]
    for kind, (usual, telling) in _BY_LINES.items():
        is_usual = 2 * sum(bool(re.match(usual, line)) for line in lines) >= len(lines)
        if is_usual and any(re.match(telling, line) for line in lines):
            return f"{kind}. {_OR_TEXT}"
    return None


def kind_by_ending(ending: str) -> str:
    known = {"md": "Markdown", "yaml": "YAML", "yml": "YAML", "xml": "XML", "html": "a web page", "py": "source code"}
    return f"{known.get(ending, 'text in no format that is read here')}. {_OR_TEXT}"
