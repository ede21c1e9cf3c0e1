"""The places at which a call's prompt can be cached, each with a key for all that stands before it."""

from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from inspector.predict.hosted.blocks import BlockKind, PromptPart
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.rules import Writes

# Without breakpoints, prompts are compared in runs of this many of our tokens. Providers use 128 or more.
_RUN = 32
# OpenAI looks at this many of a request's first and last explicit breakpoints.
_FIRST_BREAKPOINTS, _LAST_BREAKPOINTS = 2, 50


class Prefixes(NamedTuple):
    # One for each place. The keys have 63 bits, and begin from Python's salted hash, so they never leave the
    # predictor that made them. `ends` are in our tokens.
    keys: list[int]
    ends: list[int]
    # By block, the place at its end.
    place_of: dict[int, int]
    # The keys that a reply follows in this prompt. Whichever call ended at one had been answered.
    answered: set[int]


def prefixes_of(call: HostedCall, *, with_settings: bool) -> Prefixes:
    rules, blocks, made = call.rules, call.blocks, Prefixes([], [], {}, set())
    levels = rules.before_tools, rules.before_system, rules.before_messages
    dropped = _dropped(call) if with_settings else ()
    key, end, entered = hash((call.prompt.model, call.prompt.request.salt)), call.padding, 0
    keys, ends, is_by_block = made.keys, made.ends, rules.takes_breakpoints
    for at, (block, ids) in enumerate(zip(blocks, call.prompt.parts, strict=True)):
        if at in dropped:
            continue
        if block.role == "assistant":
            made.answered.add(key)
        while with_settings and entered <= block.section:
            key, entered = hash((key, *map(call.settings.get, levels[entered]))), entered + 1
        for start in range(_RUN, 0 if is_by_block else len(ids), _RUN):
            keys.append(key := xxh3_64_intdigest(ids[start - _RUN : start], key) >> 1)
            ends.append(end + start)
        keys.append(key := xxh3_64_intdigest(ids if is_by_block else ids[(len(ids) - 1) // _RUN * _RUN :], key) >> 1)
        ends.append(end := end + len(ids))
        made.place_of[at] = len(keys) - 1
    return made


def tokens_kept(call: HostedCall) -> int:
    return call.prompt.num_tokens - sum(len(call.prompt.parts[at]) for at in _dropped(call))


def _dropped(call: HostedCall) -> set[int]:
    """The blocks of thinking that the provider takes out, as a later turn has begun."""
    if not call.rules.drops_thinking:
        return set()
    blocks = call.blocks
    asked = [at for at, block in enumerate(blocks) if block.role == "user"]
    # A user's text after tool results is part of their turn.
    turn = next((at for at in reversed(asked) if blocks[at - 1].kind is not BlockKind.RESULT), 0)
    return {at for at in range(turn) if blocks[at].kind is BlockKind.THINKING}


def looked_up(call: HostedCall, *, has_lookback: bool) -> set[int]:
    """The blocks at whose ends a call with breakpoints looks for an entry."""
    rules, blocks, breakpoints = call.rules, call.blocks, list(call.breakpoints)
    if not has_lookback:
        return set(range(max(breakpoints, default=-1) + 1))
    if rules.writes is Writes.AT_MARKS_OR_END:
        found = {*breakpoints[:_FIRST_BREAKPOINTS], *breakpoints[-_LAST_BREAKPOINTS - int(call.is_implicit) :]}
        if call.is_implicit and breakpoints:
            ends = [at for at in range(breakpoints[-1]) if blocks[at].is_last and blocks[at].message is not None]
            found.update(ends[-rules.lookback :], [at for at in ends if blocks[at].section is PromptPart.SYSTEM][-1:])
        return found
    found = set()
    for point in breakpoints:
        positions = 0
        for at in range(point, -1, -1):
            is_in_run = (
                at < point
                and blocks[at].kind is blocks[at + 1].kind
                and blocks[at].kind in (BlockKind.CALL, BlockKind.RESULT)
            )
            if not (is_in_run and rules.runs_are_one):
                positions += 1
            if positions > rules.lookback:
                break
            found.add(at)
    return found
