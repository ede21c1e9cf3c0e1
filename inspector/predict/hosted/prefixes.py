"""The places at which a call's prompt can be cached, each with a key for all that stands before it."""

from array import array
from typing import NamedTuple

from inspector.predict.hosted.blocks import Kind, Section
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.rules import Writes

# Where a cache needs no marks, prompts are compared in runs of this many of our tokens. Providers use 128 or more.
_RUN = 32
# OpenAI looks at this many of a request's first and last explicit breakpoints.
_FIRST_MARKS, _LAST_MARKS = 2, 50


class Prefixes(NamedTuple):
    # One entry for each place. `ends` are in our tokens.
    keys: list[int]
    ends: list[int]
    # By block, the place at its end.
    place_of: dict[int, int]
    # The keys that a reply follows in this prompt. Whichever call ended at one had been answered.
    answered: set[int]


class PrefixMaker:
    def __init__(self) -> None:
        # Each block's ids are kept with their runs, so that no other object gets their `id`.
        self._runs: dict[tuple[int, bool], tuple[array[int], list[tuple[int, int]]]] = {}

    def of(self, call: HostedCall, *, with_settings: bool) -> Prefixes:
        rules, blocks, made = call.rules, call.blocks, Prefixes([], [], {}, set())
        levels = rules.before_tools, rules.before_system, rules.before_messages
        asked = [at for at, block in enumerate(blocks) if block.role == "user"]
        # A user's text behind tool results is part of their turn.
        turn = next((at for at in reversed(asked) if blocks[at - 1].kind is not Kind.RESULT), 0)
        key, end, entered = hash((call.prompt.model, call.prompt.request.salt)), call.padding, 0
        for at, (block, ids) in enumerate(zip(blocks, call.prompt.parts, strict=True)):
            if with_settings and rules.drops_thinking and block.kind is Kind.THINKING and at < turn:
                continue
            if block.role == "assistant":
                made.answered.add(key)
            while with_settings and entered <= block.section:
                key, entered = hash((key, *map(call.settings.get, levels[entered]))), entered + 1
            for run, length in self._runs_of(ids, rules.takes_marks):
                key, end = hash((key, run)), end + length
                made.keys.append(key)
                made.ends.append(end)
            made.place_of[at] = len(made.keys) - 1
        return made

    def _runs_of(self, ids: "array[int]", is_whole: bool) -> list[tuple[int, int]]:
        if (id(ids), is_whole) not in self._runs:
            runs = [ids] if is_whole else [ids[at : at + _RUN] for at in range(0, len(ids), _RUN)]
            self._runs[id(ids), is_whole] = ids, [(hash(run.tobytes()), len(run)) for run in runs]
        return self._runs[id(ids), is_whole][1]


def looked_up(call: HostedCall, *, has_lookback: bool) -> set[int]:
    """The blocks at whose ends a call with breakpoints looks for an entry."""
    rules, blocks, marks = call.rules, call.blocks, list(call.marks)
    if not has_lookback:
        return set(range(max(marks, default=-1) + 1))
    if rules.writes is Writes.AT_MARKS_OR_END:
        found = {*marks[:_FIRST_MARKS], *marks[-_LAST_MARKS - call.is_implicit :]}
        if call.is_implicit and marks:
            ends = [at for at in range(marks[-1]) if blocks[at].is_last and blocks[at].message is not None]
            found.update(ends[-rules.lookback :], [at for at in ends if blocks[at].section is Section.SYSTEM][-1:])
        return found
    found = set()
    for mark in marks:
        positions = 0
        for at in range(mark, -1, -1):
            is_in_run = (
                at < mark and blocks[at].kind is blocks[at + 1].kind and blocks[at].kind in (Kind.CALL, Kind.RESULT)
            )
            if (positions := positions + (not (is_in_run and rules.runs_are_one))) > rules.lookback:
                break
            found.add(at)
    return found
