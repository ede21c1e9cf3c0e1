"""The fix for breakpoints: marks where prompts stop being the same, and at the end of each turn of a conversation."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.logs.fields import mapping
from inspector.logs.formats.content import text_part
from inspector.logs.formats.marks import MARK
from inspector.logs.request import Request
from inspector.predict.hosted.blocks import BlockKind, ContentBlock, PromptPart, blocks_of, breakpoint_on
from inspector.predict.hosted.call import NO_FIELDS
from inspector.predict.hosted.rules import Rules, Writes

# Blocks that begin with this many equal characters are one text with a changing end.
_SAME_START = 256
# A last block is marked if this share of the prompts is sent again. Below it, its dearer writes do not pay.
_CONTINUED = 0.2
_WITH_TTL = (MARK, "prompt_cache_options")


def with_breakpoints_placed(
    requests: Sequence[Request], rules_of: Callable[[Request], Rules], *, long: bool
) -> list[Request]:
    """These are the requests of one application."""
    chats = _split([_chat(request) for request in requests], requests)
    every = [blocks_of(chat) for chat in chats]
    paths = [_keys(request, blocks) for request, blocks in zip(requests, every, strict=True)]
    times = Counter(key for path in paths for key in path)
    ends = {path[-1] for path in paths}
    marks_the_end = sum(times[path[-1]] > 1 for path in paths) >= _CONTINUED * len(paths)
    placed = []
    for request, chat, blocks, path in zip(requests, chats, every, paths, strict=True):
        rules, sizes = rules_of(request), list(accumulate(len(block.text) for block in blocks))
        shared = [at for at, key in enumerate(path) if times[key] > 1]
        # After a fork, fewer prompts go on together, and not only because one of them ended there.
        forks = [at for at in shared if path[at] not in ends and times[path[at]] > times[path[at + 1]]]
        earlier_ends = [at for at in shared if path[at] in ends and at < len(path) - 1]
        # Most useful first: this turn's end, the last turn's, the best fork and the last, and the fixed opening's end.
        wanted = [len(path) - 1, *earlier_ends[-1:]] if marks_the_end else earlier_ends[-1:]
        wanted += [max(forks, key=lambda at: times[path[at]] * sizes[at]), forks[-1]] if forks else []
        wanted += [at for at in shared if blocks[at].section is not PromptPart.MESSAGES][-1:]
        chosen = list(dict.fromkeys(at for one in wanted if (at := _markable(blocks, one, rules)) is not None))
        breakpoints = tuple(
            breakpoint_on(blocks[at], chat, rules.long_ttl if long else None)
            for at in sorted(chosen[: rules.most_marks])
        )
        fields = without_breakpoints(request, rules).hosted or NO_FIELDS
        placed.append(replace(request, prompt=chat, hosted=replace(fields, breakpoints=breakpoints)))
    return placed


def with_long_lifetime(request: Request, rules: Rules) -> Request:
    fields = request.hosted or NO_FIELDS
    given = dict(fields.parameters)
    if rules.writes is Writes.AT_MARKS_OR_END:
        given["prompt_cache_options"] = {**mapping(given.get("prompt_cache_options")), "ttl": rules.long_ttl}
    elif not rules.takes_breakpoints:
        given["prompt_cache_retention"] = rules.long_ttl
    elif MARK in given:
        given[MARK] = {"type": "ephemeral", "ttl": rules.long_ttl}
    breakpoints = tuple(replace(point, ttl=rules.long_ttl) for point in fields.breakpoints)
    return replace(request, hosted=replace(fields, breakpoints=breakpoints, parameters=given))


def with_short_lifetime(request: Request) -> Request:
    fields = request.hosted or NO_FIELDS
    given = {
        key: {name: inner for name, inner in mapping(value).items() if name != "ttl"} if key in _WITH_TTL else value
        for key, value in fields.parameters.items()
    }
    breakpoints = tuple(replace(point, ttl=None) for point in fields.breakpoints)
    return replace(request, hosted=replace(fields, breakpoints=breakpoints, parameters=given))


def without_breakpoints(request: Request, rules: Rules) -> Request:
    fields = request.hosted or NO_FIELDS
    parameters = {key: value for key, value in fields.parameters.items() if key != MARK}
    if rules.writes is Writes.AT_MARKS_OR_END:
        # Otherwise the end of each prompt is written, and paid for.
        parameters["prompt_cache_options"] = {**mapping(parameters.get("prompt_cache_options")), "mode": "explicit"}
    return replace(request, hosted=replace(fields, breakpoints=(), parameters=parameters))


def _chat(request: Request) -> Chat:
    assert isinstance(request.prompt, Chat)
    return request.prompt


def _keys(request: Request, blocks: Sequence[ContentBlock]) -> list[int]:
    """For each block, a hash of the prompt up to its end."""
    texts = ((block.role, block.text) for block in blocks)
    return list(accumulate(map(hash, texts), lambda key, text: hash((key, text)), initial=hash(request.model)))[1:]


def _markable(blocks: Sequence[ContentBlock], at: int, rules: Rules) -> int | None:
    """That block, or the nearest before it that can take a mark. At OpenAI only an input's text can."""

    def can(block: ContentBlock) -> bool:
        is_input = block.kind in (BlockKind.TEXT, BlockKind.RESULT) and block.role != "assistant"
        return is_input if rules.writes is Writes.AT_MARKS_OR_END else block.kind is not BlockKind.THINKING

    return next((before for before in range(at, -1, -1) if can(blocks[before])), None)


def _split(chats: list[Chat], requests: Sequence[Request]) -> list[Chat]:
    """A mark ends a block. So a text whose end varies is cut in two, after the last line that never does."""
    texts: dict[tuple[int, str], set[str]] = {}
    keyed = []
    for chat, request in zip(chats, requests, strict=True):
        blocks = blocks_of(chat)
        before = [hash(request.model), *_keys(request, blocks)]
        keyed.append(
            [
                ((key, b.text[:_SAME_START]), b)
                for key, b in zip(before, blocks, strict=False)
                if b.kind is BlockKind.TEXT
            ]
        )
        for key, block in keyed[-1]:
            texts.setdefault(key, set()).add(block.text)
    cuts = {key: _cut(os.path.commonprefix(list(same))) for key, same in texts.items() if len(same) > 1}  # noqa: RUF071
    return [
        _with_cuts(chat, [(block, cuts[key]) for key, block in texts_of_chat if key in cuts])
        for chat, texts_of_chat in zip(chats, keyed, strict=True)
    ]


def _cut(common: str) -> int:
    ends = (common.rfind(end) + len(end) for end in ("\n", ". ", " "))
    return next((end for end in ends if end >= max(_SAME_START, 0.9 * len(common))), len(common))


def _with_cuts(chat: Chat, cuts: Sequence[tuple[ContentBlock, int]]) -> Chat:
    messages = list(chat.messages)
    for block, cut in reversed(cuts):
        if block.message is not None and block.text[cut:].strip():
            content, at = messages[block.message]["content"], block.part or 0
            parts = [text_part(content)] if isinstance(content, str) else list(content)
            parts[at : at + 1] = text_part(block.text[:cut]), text_part(block.text[cut:])
            messages[block.message] = {**messages[block.message], "content": parts}
    return replace(chat, messages=tuple(messages)) if cuts else chat
