"""A request with all that a hosted cache goes by: its blocks, its breakpoints and its settings."""

import json
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.logs.fields import at_path, mapping
from inspector.logs.formats.marks import MARK
from inspector.logs.request import HostedFields, Request, Tier
from inspector.predict.hosted.blocks import BlockKind, ContentBlock, block_at, blocks_as_sent
from inspector.predict.hosted.rules import Rules, Setting, Writes
from inspector.predict.keys import KeyedRequest
from inspector.prompts.tokenized import TokenizedRequest

NO_FIELDS = HostedFields()
# Where each API has the setting.
_EFFORTS = ("reasoning_effort", "reasoning.effort", "output_config.effort")
_SCHEMAS = ("response_format", "text.format", "output_config.format", "output_format", "output_config.text_format")
PATHS: dict[str, tuple[str, ...]] = {
    "effort": _EFFORTS,
    "output schema": _SCHEMAS,
    "verbosity": ("verbosity", "text.verbosity"),
    **{name: (name,) for name in ("tool_choice", "thinking", "parallel_tool_calls", "prompt_cache_key")},
}


class HostedCall(KeyedRequest, frozen=True, kw_only=True):
    # The prompt's parts are the ids of these blocks.
    blocks: list[ContentBlock]
    rules: Rules
    # The blocks that it writes at, each with whether for the longer lifetime.
    breakpoints: dict[int, bool]
    # Those that differ from the provider's default.
    settings: Mapping[Setting, str]
    # For a cache that takes no breakpoints.
    asks_for_long: bool = False
    # Whether the provider chose its last breakpoint.
    is_implicit: bool = False
    # Tokens that a fix adds to its fixed opening.
    padding: int = 0

    @property
    def fields(self) -> HostedFields:
        return self.prompt.request.hosted or NO_FIELDS


def call_of(prompt: TokenizedRequest, rules: Rules) -> HostedCall:
    chat, fields = prompt.request.prompt, prompt.request.hosted or NO_FIELDS
    assert isinstance(chat, Chat)
    blocks, given = blocks_as_sent(prompt.request), fields.parameters
    asked = _first_at(given, ("prompt_cache_options.ttl", "prompt_cache_retention"))
    is_long = asked == rules.long_ttl if asked else rules.long_by_default
    places = [
        (block_at(point, chat, blocks), point.ttl == rules.long_ttl if point.ttl else is_long)
        for point in fields.breakpoints
    ]
    is_implicit = rules.writes is Writes.AT_MARKS_OR_END and at_path(given, "prompt_cache_options.mode") != "explicit"
    if is_implicit:
        places.append((_last(blocks, lambda block: block.role != "assistant"), is_long))
    elif rules.writes is Writes.AT_MARKS and MARK in given:
        is_long = at_path(given[MARK], "ttl") == rules.long_ttl
        places.append((_last(blocks, lambda block: block.kind is not BlockKind.THINKING), is_long))
    breakpoints = dict(sorted((at, long) for at, long in places if at is not None)) if rules.takes_breakpoints else {}
    context = at_path(given.get("reasoning"), "context")
    drops_thinking = context == "current_turn" or (rules.drops_thinking and context != "all_turns")
    # A call with no thinking must not have a miss blamed on it.
    has_thinking = any(block.kind is BlockKind.THINKING for block in blocks)
    return HostedCall(
        prompt,
        blocks=blocks,
        rules=replace(rules, drops_thinking=drops_thinking and has_thinking),
        breakpoints=breakpoints,
        settings=_settings(fields, prompt.request.tier or Tier(), blocks, rules),
        asks_for_long=is_long,
        is_implicit=is_implicit,
    )


def _last(blocks: list[ContentBlock], fits: Callable[[ContentBlock], bool]) -> int | None:
    return next((at for at in reversed(range(len(blocks))) if fits(blocks[at])), None)


def _first_at(given: Mapping[str, object], paths: tuple[str, ...]) -> object:
    for path in paths:
        if path.partition(".")[0] in given and (value := at_path(given, path)):
            return value
    return None


def _settings(fields: HostedFields, tier: Tier, blocks: list[ContentBlock], rules: Rules) -> dict[Setting, str]:
    given = fields.parameters
    values: dict[Setting, object] = {
        "images": any(block.text.startswith("<image ") for block in blocks),
        "web search": any(kind.startswith("web_search") for kind in fields.server_tools),
        "speed": tier.speed,
        "service_tier": tier.service_tier,
    }
    if given:
        effort, schema, choice = _first_at(given, _EFFORTS), _first_at(given, _SCHEMAS), given.get("tool_choice")
        # `display` only chooses what the reply shows.
        thinking = {key: value for key, value in mapping(given.get("thinking")).items() if key != "display"}
        values |= {
            "tool_choice": choice not in ("auto", {"type": "auto"}, {"auto": {}}) and choice,
            "thinking": thinking.get("type") != rules.default_thinking and thinking,
            "effort": effort != rules.default_effort and effort,
            "parallel_tool_calls": given.get("parallel_tool_calls") is False and "false",
            "output schema": schema != {"type": "text"} and schema,
            "verbosity": (one := _first_at(given, PATHS["verbosity"])) != "medium" and one,
            "prompt_cache_key": given.get("prompt_cache_key"),
        }
    names = (*rules.before_tools, *rules.before_system, *rules.before_messages)
    return {name: json.dumps(values[name], sort_keys=name != "output schema") for name in names if values.get(name)}


def with_setting_of(other: Request, name: str, request: Request) -> Request:
    """`name` is in `PATHS`, or a field of `Tier`."""
    if name not in PATHS:
        return replace(request, tier=replace(request.tier or Tier(), **{name: getattr(other.tier, name, None)}))
    fields, theirs = request.hosted or NO_FIELDS, (other.hosted or NO_FIELDS).parameters
    given = dict(fields.parameters)
    for path in PATHS[name]:
        (outer, _, inner), value = path.partition("."), at_path(theirs, path)
        if inner:
            value = {key: one for key, one in (mapping(given.get(outer)) | {inner: value}).items() if one is not None}
        if value is None or value == {}:
            given.pop(outer, None)
        else:
            given[outer] = value
    return replace(request, hosted=replace(fields, parameters=given))
