"""The fix for breakpoints: one rule for all requests of an application, which needs no knowledge of later requests."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.logs.fields import mapping
from inspector.logs.formats.content import text_part
from inspector.logs.formats.marks import MARK
from inspector.logs.request import Request
from inspector.predict.hosted.blocks import BlockKind, ContentBlock, PromptPart, blocks_of, breakpoint_on
from inspector.predict.hosted.call import NO_FIELDS
from inspector.predict.hosted.rules import Rules, Writes
from inspector.runtime.wording import listed

# Blocks that begin with this many equal characters are one text with a changing end.
_SAME_START = 256
# A place is marked if this share of the prompts is sent again up to there. Below it, the dearer writes do not pay.
_REPEATED = 0.2
_WITH_TTL = (MARK, "prompt_cache_options")
_FROM_END = {0: "the last block", 1: "the block before the last"}


class Placement(NamedTuple):
    # The blocks at which text that many requests begin with ends. They count from 0 after the tools.
    openings: tuple[int, ...]
    # How many blocks before its last one a request is marked, and then also before its latest reply.
    from_end: int | None
    # The rule as advice.
    words: str


def placement_for(requests: Sequence[Request]) -> Placement:
    """These are the requests of one application."""
    every = [blocks_of(chat) for chat in _split(requests)]
    paths = [_keys(request, blocks) for request, blocks in zip(requests, every, strict=True)]
    times, ends = Counter(key for path in paths for key in path), {path[-1] for path in paths}
    openings, distances, names = Counter[int](), Counter[int](), dict[int, str]()
    for blocks, path in zip(every, paths, strict=True):
        shared, tools = [at for at, key in enumerate(path) if times[key] > 1], _num_tools(blocks)
        # After a fork, fewer prompts go on together, and not only because one of them ended there.
        forks = [at for at in shared if path[at] not in ends and times[path[at]] > times[path[at + 1]]]
        reply = next((at for at, block in enumerate(blocks) if block.role == "assistant"), len(blocks))
        system = [at for at in shared if blocks[at].section is not PromptPart.MESSAGES][-1:]
        fixed = {at for at in (*forks, *system) if tools - 1 <= at < reply}
        openings.update(at - tools for at in fixed)
        names |= {at - tools: _name(blocks[at], len(blocks) > at + 1 and blocks[at + 1]) for at in fixed}
        distances.update(len(path) - 1 - at for at in shared[-1:] if at not in fixed and at >= tools)
    least = _REPEATED * len(requests)
    from_end = min((distance for distance, number in distances.items() if number >= least), default=None)
    places = sorted(place for place, number in openings.items() if number >= least)
    # The widest opening and the longest, which leaves two breakpoints for the conversation.
    places = sorted({*places[:1], *places[-1:]})
    words = [names[place] for place in places]
    has_turns = any(block.role == "assistant" for blocks in every for block in blocks)
    if from_end is not None:
        end = _FROM_END.get(from_end, f"the block that stands {from_end} before the last")
        words += [end, "the block before the latest reply"] if has_turns else [end]
    advice = f"In each request, mark {listed(dict.fromkeys(words))}. Mark nothing else." if words else ""
    return Placement(tuple(places), from_end, advice)


def _num_tools(blocks: Sequence[ContentBlock]) -> int:
    return sum(block.message is None for block in blocks)


def _name(block: ContentBlock, following: ContentBlock | Literal[False]) -> str:
    if block.message is None:
        return "the last tool"
    what = "the system prompt" if block.section is PromptPart.SYSTEM else f"the opening {block.role} message"
    goes_on = following and following.message == block.message
    return f"the end of the fixed part of {what}" if goes_on else f"the end of {what}"


def with_breakpoints_placed(
    requests: Sequence[Request], placement: Placement, rules_of: Callable[[Request], Rules], ttl: str | None
) -> Iterator[Request]:
    for request, chat in zip(requests, _split(requests), strict=True):
        rules, blocks = rules_of(request), blocks_of(chat)
        wanted = [_num_tools(blocks) + place for place in placement.openings]
        if placement.from_end is not None:
            pairs = enumerate(pairwise(blocks))
            before_replies = [at for at, (one, after) in pairs if one.role != "assistant" == after.role]
            wanted = [len(blocks) - 1 - placement.from_end, *before_replies[-1:], *wanted]
        markable = (_markable(blocks, min(at, len(blocks) - 1), rules) for at in wanted)
        chosen = list(dict.fromkeys(at for at in markable if at is not None))[: rules.most_marks]
        breakpoints = tuple(breakpoint_on(blocks[at], chat, ttl) for at in sorted(chosen))
        fields = without_breakpoints(request, rules).hosted or NO_FIELDS
        yield replace(request, prompt=chat, hosted=replace(fields, breakpoints=breakpoints))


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


def _split(requests: Sequence[Request]) -> list[Chat]:
    """A mark ends a block. So a text whose end varies is cut in two, after the last line that never does."""
    texts: dict[tuple[int, str], set[str]] = {}
    chats, keyed = list(map(_chat, requests)), []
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
