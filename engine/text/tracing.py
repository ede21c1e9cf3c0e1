"""Renders a chat template with a placeholder for each message's text, and watches what it does with them.

A template that only copies and trims its texts renders any others in the same way. Many also look for a tag in them,
which is noted as a condition on the texts. Any other use of a placeholder ends the trace.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, NoReturn, TypeGuard, cast

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from more_itertools import always_iterable
from msgspec import Struct
from msgspec.structs import replace

from engine.text.sandbox import Sandbox

_NAME = "PREFIXINSPECTTEXT"
# The spaces at its ends show where a template trims. Python's escapes and HTML's each change one of the other signs.
PLACEHOLDER = re.compile(f"(\u2028?)\ue000&{_NAME}([0-9]+)\ue001(\u2029?)")

# These go by a value's type, or pass it on unchanged.
_BLIND = frozenset(
    {"string", "default", "d", "defined", "undefined", "none", "mapping", "iterable", "sequence", "number"}
    | {"boolean", "true", "false", "integer"}
)
# These go by a list's or a dict's items, and not by what is in those.
_OF_CONTAINERS = frozenset(
    {"length", "count", "list", "first", "last", "reverse", "items", "join", "map"}
    | {"select", "reject", "selectattr", "rejectattr"}
)
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "gt")},
    "lteq": operator.le,
    "gteq": operator.ge,
    "in": lambda item, among: item in among,
    "notin": lambda item, among: item not in among,
}


class Untraceable(Exception):
    """What the template writes depends on more than the conditions can say."""


class Conditions(Struct, frozen=True):
    """What a text must be like for the template to treat it as it did a placeholder. It must not be blank either."""

    lacks: frozenset[str] = frozenset()
    not_part_of: frozenset[str] = frozenset()
    # The characters that it must not begin or end with, trimmed or not.
    not_at_ends: frozenset[str] = frozenset()

    def hold_for(self, texts: Sequence[str]) -> bool:
        if not all(trimmed := list(map(str.strip, texts))):
            return False
        if self.lacks and any(map("\ue001".join(texts).__contains__, self.lacks)):
            return False
        if self.not_part_of and any(text in other for other in self.not_part_of for text in trimmed):
            return False
        ends = (text[at] for text in (*texts, *trimmed) for at in (0, -1)) if self.not_at_ends else ()
        return self.not_at_ends.isdisjoint(ends)


class _Length:
    """Of a message's text. All that is known is that it is above 0."""

    def __repr__(self) -> str:
        return _NAME


def placeholder(number: int) -> str:
    return f"\u2028\ue000&{_NAME}{number}\ue001\u2029"


def check_intact(text: str) -> None:
    if text.count(_NAME) != len(PLACEHOLDER.findall(text)):
        raise Untraceable


def _is_text(value: object) -> TypeGuard[str]:
    """Whether it is a string with a message's text in it."""
    if not (isinstance(value, str) and _NAME in value):
        return False
    check_intact(value)
    return True


def _holds_text(value: object) -> bool:
    """An iterator does not show its items, so it may."""
    return isinstance(value, Iterator) or _NAME in repr(value)


def _give_up(_: object) -> NoReturn:
    raise Untraceable


def _unopened(value: Any) -> Any:
    if _is_text(value) or isinstance(value, _Length):
        raise Untraceable
    return value


class _Watched(NodeTransformer):
    """Jinja compiles these operations to plain Python. As filters, the sandbox sees them."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Compare):
            if len(node.ops) > 1:
                return _filtered(node.expr, "untraceable")
            return _filtered(node.expr, "compare", nodes.Const(node.ops[0].op), node.ops[0].expr)
        if isinstance(node, nodes.For):
            node.iter = _filtered(cast(nodes.Expr, node.iter), "unopened")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node.node = _filtered(node.node, "unopened")
        elif isinstance(node, nodes.Pair):
            node.key = _filtered(node.key, "unopened")
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _filtered(node.dyn_args, "unopened")
        return node


def _filtered(value: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)


class TracingSandbox(Sandbox):
    def compile_watched(self, source: str) -> jinja2.Template:
        """Call it once, after all filters were added."""
        self.conditions = Conditions()
        self.filters = {name: self._watched(name, function) for name, function in self.filters.items()}
        self.tests = {name: self._watched(name, function) for name, function in self.tests.items()}
        self.filters |= {"compare": self._compare, "unopened": _unopened, "untraceable": _give_up}
        return self.from_string(_Watched().visit(self.parse(source)).set_environment(self))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return super().getitem(obj if isinstance(argument, str) else _unopened(obj), _unopened(argument))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(function, Macro) or function is Namespace):
            method = getattr(function, "__wrapped__", function)
            owner = getattr(method, "__self__", None)
            # Jinja adds arguments of its own, whose names begin so.
            given = (*args, *(value for name, value in kwargs.items() if not name.startswith("_")))
            if any(map(_holds_text, given)) or (isinstance(owner, list | tuple) and _holds_text(owner)):
                raise Untraceable
            if _is_text(owner):
                self._note_method(method.__name__, owner, given)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _holds_text(left) or _holds_text(right):
            raise Untraceable
        return super().call_binop(context, operator, left, right)

    def _watched(self, name: str, function: Any) -> Callable[..., Any]:
        # Jinja passes some filters its context first.
        at = 1 if hasattr(function, "jinja_pass_arg") else 0

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            value, others = args[at], (*args[at + 1 :], *kwargs.values())
            if name in _BLIND and not isinstance(value, _Length):
                return function(*args, **kwargs)
            if any(map(_holds_text, others)):
                raise Untraceable
            if _is_text(value):
                if name in ("length", "count"):
                    return _Length()
                self._note_method("strip" if name == "trim" else name, value, others)
            elif name not in _OF_CONTAINERS and _holds_text(value):
                raise Untraceable
            return function(*args, **kwargs)

        return watched

    def _note_method(self, name: str, text: str, arguments: Sequence[Any]) -> None:
        first = arguments[0] if arguments else None
        if name in ("startswith", "endswith", "split", "rsplit", "replace"):
            self._note_search(text, first)
        elif name not in ("strip", "lstrip", "rstrip") or any(char in placeholder(0) for char in first or ""):
            raise Untraceable
        elif first:
            self.conditions = replace(self.conditions, not_at_ends=self.conditions.not_at_ends.union(first))

    def _note_search(self, text: object, wanted: object) -> None:
        # With other text beside a message's, what is wanted might lie across the two.
        if not (_is_text(text) and PLACEHOLDER.fullmatch(text) and isinstance(wanted, str)) or wanted in text:
            raise Untraceable
        self.conditions = replace(self.conditions, lacks=self.conditions.lacks | {wanted})

    def _compare(self, left: Any, name: str, right: Any) -> Any:
        compare, is_search = _COMPARISONS[name], name in ("in", "notin")
        if isinstance(left, _Length) and right == 0:
            return compare(1, 0)
        held = [side for side in (left, right) if _holds_text(side)]
        # A search in a dict looks only at its keys, which hold no text.
        if not held or (is_search and isinstance(right, dict) and not _holds_text(left)):
            return compare(left, right)
        if len(held) > 1 or not (is_search or name in ("eq", "ne")):
            raise Untraceable
        other = right if held[0] is left else left
        if is_search and other is left:
            self._note_search(right, left)
        elif _is_text(held[0]):
            texts = (one for one in always_iterable(other) if isinstance(one, str))
            self.conditions = replace(self.conditions, not_part_of=self.conditions.not_part_of.union(texts))
        elif isinstance(held[0], _Length) or (other and not isinstance(other, str)):
            # A whole message could equal another list or dict, but never an empty one or a string.
            raise Untraceable
        return compare(left, right)
