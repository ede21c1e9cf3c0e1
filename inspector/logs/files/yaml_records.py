"""A YAML file as the JSON that it stands for. VCR cassettes are the only YAML that is read."""

import json
from collections.abc import Iterator

import yaml

from inspector.logs.files.json_records import MAX_DEPTH, TOO_DEEP
from inspector.logs.files.stream import MAX_RECORD_CHARS, TOO_LARGE, Record, TextStream, encoding_problem


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


def _as_written(loader: _Loader, node: yaml.Node) -> object:
    """For dates, and for Python's or Ruby's own tags, whose classes are never made."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True)


_Loader.add_constructor(None, _as_written)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _as_written)
for _tag in ("tag:yaml.org,2002:binary", "!binary"):
    _Loader.add_constructor(_tag, lambda _, node: {"base64_string": node.value})


def yaml_records(stream: TextStream) -> Iterator[Record]:
    text = stream.read(MAX_RECORD_CHARS + 1)
    try:
        problem = TOO_LARGE if len(text) > MAX_RECORD_CHARS else encoding_problem(text) or _past_a_limit(text)
        if problem:
            yield Record(1, problem=problem)
            return
        for document in yaml.load_all(text, _Loader):
            yield Record(1, json.loads(json.dumps(document, default=str)))
    # PyYAML lets Python's own errors through for a value that does not fit its tag, such as `!!bool maybe`.
    except (yaml.YAMLError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        # Not the library's message, which quotes the line. That may be a header with a key in it.
        mark = getattr(error, "problem_mark", None)
        yield Record(mark.line + 1 if mark else 1, problem="Not valid YAML.")


def _past_a_limit(text: str) -> str | None:
    """Aliases can make a small file stand for a huge one, so its size is summed before anything is built."""
    size, anchored = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 1
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        if len(opened) > MAX_DEPTH or size > MAX_RECORD_CHARS:
            return TOO_DEEP if len(opened) > MAX_DEPTH else TOO_LARGE
    return None
