"""The fix for a setting that is part of a hosted cache's prefix, and changes from request to request."""

import json
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from statistics import mode

from msgspec.structs import replace

from inspector.analysis.advisors.breakpoints import BreakpointAdvisor
from inspector.analysis.finding import Finding
from inspector.analysis.fixes import FaultFix
from inspector.analysis.replayer import Change, Edit
from inspector.diagnosis.cause import Effect, Fix, Stage, Traffic
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.appending import Appender, only_grows, turns
from inspector.logs.fields import at_path, mapping
from inspector.logs.request import Missing, Prompt, Request
from inspector.predict.hosted.call import PATHS, with_setting_of

_DEFAULT = "the default"
# These say what the reply has to be. One request's value would be wrong for another, so each is asked for in words.
_IN_WORDS = {
    "tool_choice": "Leave tool_choice out. To have a tool called, or none, ask for that in the last message.",
    "output schema": "Give the schema as text in the last message, and check the reply against it. Or send one schema "
    "that covers all answers.",
}
_ONE_KEY = "Give one prompt_cache_key to all requests that begin alike."
# After any fix of the prompts' own text.
_LAST_ROUND = 100


def with_one_value(finding: Finding, advisor: BreakpointAdvisor) -> Finding:
    name, groups = finding.cause.where, advisor.groups_with(finding.losses)
    calls = {at: advisor.calls[at] for group in groups for at in group}
    values = {at: next((v for key, v in call.settings.items() if key == name), _DEFAULT) for at, call in calls.items()}
    pairs = ((before, at) for before, at in pairwise(values) if at in finding.losses and values[before] != values[at])
    if quoted := next(pairs, ()):
        evidence = excerpts(*(f"{name}: {values[at]}" for at in quoted))
        finding = replace(finding, cause=replace(finding.cause, evidence=evidence), quoted=quoted)
    finding = finding.with_note(f"These requests have {len(set(values.values())):,} values for it.")
    edits = []
    for group in groups:
        usual = _DEFAULT if name in _IN_WORDS else mode(values[at] for at in group)
        model = next((calls[at].prompt.request for at in group if values[at] == usual), Request(Missing()))
        others = tuple(at for at in group if values[at] != usual)
        edits.append(Edit(partial(map, partial(with_setting_of, model, name)), (others,)))
    if name not in _IN_WORDS:
        effects = [Effect.PARAMETERS] if name in ("thinking", "effort", "verbosity", "parallel_tool_calls") else []
        advice = _ONE_KEY if name == "prompt_cache_key" else ""
        return replace(finding, effects=frozenset(effects)).with_fix(Change(edits=tuple(edits)), advice)
    asked = {at: _in_words(name, calls[at].fields.parameters) for at, value in values.items() if value != _DEFAULT}
    applications = frozenset(advisor.history[at].diagnosis.application for at in asked)
    step = Fix(partial(_ask, asked), Stage.MOVE, Effect.IN_WORDS)
    change = Change((FaultFix(applications, {step: frozenset()}, _LAST_ROUND),), tuple(edits))
    return replace(finding, effects=frozenset([step.effect])).with_fix(change, _IN_WORDS[name])


def _in_words(name: str, parameters: Mapping[str, object]) -> str:
    value = next(filter(None, (at_path(dict(parameters), path) for path in PATHS[name])))
    if name == "output schema":
        schema = at_path(value, "json_schema.schema") or at_path(value, "schema") or value
        return f"Answer with JSON of this schema: {json.dumps(schema, ensure_ascii=False)}"
    tools = (at_path(value, path) for path in ("name", "function.name", "tool.name"))
    if tool := next(filter(None, tools), None):
        return f"Now call the tool {tool}."
    kind = value if isinstance(value, str) else mapping(value).get("type") or next(iter(mapping(value)), "")
    return {"none": "Now call no tool.", "any": "Now call a tool.", "required": "Now call a tool."}.get(
        kind, f"Now choose tools as this says: {json.dumps(value, ensure_ascii=False)}"
    )


def _ask(asked: Mapping[int, str], traffic: Traffic) -> list[Prompt]:
    appender, fixed = Appender(), []
    for request, before, alignment in turns(traffic):
        lines = [asked[request.index]] if request.index in asked else []
        fixed.append(appender.add(request.prompt, lines, before if only_grows(alignment) else None))
    return fixed
