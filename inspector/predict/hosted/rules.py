"""A model's caching rules, from the dated table beside this file and the user's changes to it."""

import re
import tomllib
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from engine.errors import UserError
from inspector.logs.formats import providers
from inspector.logs.request import Provider
from inspector.prompts.prices import Factors

TABLE = Path(__file__).with_name("rules.toml")

Setting = Literal[
    "speed", "web search", "tool_choice", "images", "thinking", "effort",
    "parallel_tool_calls", "output schema", "verbosity", "prompt_cache_key", "service_tier",
]  # fmt: skip
_Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=10**9)]
_Factor = Annotated[float, msgspec.Meta(gt=0, le=1000)]


class Writes(Enum):
    """Where a call leaves entries."""

    AT_MARKS = "at_marks"
    # And at the last input, unless the request turns that off.
    AT_MARKS_OR_END = "at_marks_or_end"
    EVERYWHERE = "everywhere"
    # At its end, and where it parts from an earlier prompt.
    AT_ENDS_AND_FORKS = "at_ends_and_forks"
    NOWHERE = "nowhere"


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    provider: Provider
    writes: Writes
    minimum: _Count
    lifetime: _Amount
    long_lifetime: _Amount
    first_token: _Amount
    read_price: _Amount
    # Whether the minimum is this model's own, and no guess from its relatives.
    is_known: bool = True
    # A read is rounded down to a multiple of this.
    step: _Count = 1
    most_marks: _Count = 4
    lookback: _Count = 1
    runs_are_one: bool = False
    # The name that asks for the longer lifetime, where there is one.
    long_ttl: str | None = None
    long_by_default: bool = False
    write_price: _Factor = 1
    long_write_price: _Factor = 1
    tier_prices: dict[str, _Factor] = {}
    before_tools: tuple[Setting, ...] = ()
    before_system: tuple[Setting, ...] = ()
    before_messages: tuple[Setting, ...] = ()
    default_effort: str | None = None
    default_thinking: str = "disabled"
    # Whether a new user turn drops the thinking of earlier ones.
    drops_thinking: bool = False
    tools_after_system: bool = False

    @property
    def takes_breakpoints(self) -> bool:
        return self.writes in (Writes.AT_MARKS, Writes.AT_MARKS_OR_END)

    @property
    def factors(self) -> Factors:
        return Factors(1, self.read_price, self.write_price, self.long_write_price, self.tier_prices)


def read_rules(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise UserError(f"Cannot read the rules {file}: {why}. Check the path.") from error


class RuleBook:
    def __init__(self, file: str | None = None, text: str | None = None) -> None:
        """`text` has the user's changes, which came from `file`."""
        self._tables = [tomllib.loads(TABLE.read_text(encoding="utf-8"))]
        self.dated = str(self._tables[0]["dated"])
        self._rules: dict[tuple[str, str | None], Rules] = {}
        if file:
            self._add(file, text or "")
            self.dated += f", with {file}"

    def _add(self, file: str, text: str) -> None:
        try:
            self._tables.append(changes := tomllib.loads(text))
            if unknown := changes.keys() - self._tables[0].keys():
                raise ValueError(f"it has no place for `{min(unknown)}`")
            # So that a mistake shows even in a row that this log does not use.
            for provider in map(Provider, changes.keys() - {"dated"}):
                for row in (changes[provider], *changes[provider].get("models", ())):
                    re.compile(row["match"] if row is not changes[provider] else "")
                    _convert(provider, [self._tables[0][provider], row])
        except (ValueError, TypeError, LookupError, AttributeError, re.error, msgspec.ValidationError) as error:
            what = f"a table of `models` lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{file} is no table of rules: {what}. It has the shape of {TABLE}.") from error

    def of(self, provider: str, model: str | None) -> Rules:
        if (provider, model) not in self._rules:
            name, rows = (model or "").lower().replace(".", "-"), list[dict[str, Any]]()
            for table in (table.get(provider, {}) for table in self._tables):
                rows += [table, *(row for row in table.get("models", ()) if re.search(row["match"], name))]
            self._rules[provider, model] = _convert(provider, rows)
        return self._rules[provider, model]


rule_book = lru_cache(RuleBook)


@lru_cache(maxsize=1024)
def rules_by_name(model: str | None) -> Rules:
    """For a call that no hosted cache replays. A model with no rules gets Anthropic's, the usual ones for writes."""
    return rule_book().of(providers.by_name(model) or Provider.ANTHROPIC, model)


@lru_cache(maxsize=1024)
def factors_by_name(model: str | None) -> Factors:
    return rules_by_name(model).factors


def _convert(provider: str, rows: list[dict[str, Any]]) -> Rules:
    merged = {key: value for row in rows for key, value in row.items() if key not in ("match", "models")}
    is_known = next(row.get("is_known", True) for row in reversed(rows) if "minimum" in row)
    return msgspec.convert(merged | {"provider": provider, "is_known": is_known}, Rules)
