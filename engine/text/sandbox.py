"""Jinja's sandbox, with limits on the time and the memory that one render takes.

Signals reach only the main thread, and a watching thread would keep workers from being forked. So the checks are
compiled into the template: loops, macros and `set` read the clock.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, wraps
from time import monotonic, thread_time
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from engine.errors import TemplateLimitError
from engine.text.shared import SharedDict

# Of processor time, so that a busy or suspended machine stops no template. Real ones take milliseconds.
MOST_SECONDS = 3
# Beyond twice the request's own size, so that a long prompt is never the cause.
MOST_CHARS = 4_000_000
_BYTES_PER_CHAR = 64
# Python cannot print a larger number, and takes seconds to divide a far larger one.
_MOST_BITS = 16_384
# Reading the processor time and the memory takes system calls, so a quicker render does neither.
_CHECK_SECONDS = 0.01
_CHECK = "(monotonic() < limits.next_check or limits.check())"
# A loop reads the clock only at every 16th turn. What can double a value, such as a `set`, reads it each time.
_COUNT_TURN = f"if not (turns := turns - 1): turns = 16; {_CHECK}"

# Measuring the parts of the output before they are joined would slow an ordinary render, which has fewer.
_FEW_PARTS = 256
_DICT_ATTRIBUTES, _LOOP_ATTRIBUTES = frozenset(dir(dict)), frozenset({"first", "last", "index", "index0"})
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    dict: {"get", "items"},
    str: {"split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace"},
}
# The filters and string methods that can make a huge value in one call.
_GROWING = frozenset(
    {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "batch", "slice"}
    | {"replace", "join", "format", "format_map"}
)
_FORMAT_WIDTH = re.compile(r"[%:][^\s\d]{0,3}(\d+)")


class _Limits:
    """Of one render."""

    def __init__(self, name: str, variables: dict[str, Any]) -> None:
        self.next_check = monotonic() + _CHECK_SECONDS
        self._name, self._variables = name, variables
        self._first_usage: tuple[float, int] | None = None

    @cached_property
    def _most_chars(self) -> int:
        return MOST_CHARS + 2 * len(repr(self._variables))

    def check(self) -> bool:
        import psutil

        seconds, memory = thread_time(), psutil.Process().memory_info().rss
        self._first_usage = self._first_usage or (seconds, memory)
        if seconds - self._first_usage[0] > MOST_SECONDS:
            self.stop(f"{MOST_SECONDS} seconds")
        self.check_size((memory - self._first_usage[1]) // _BYTES_PER_CHAR)
        self.next_check = monotonic() + _CHECK_SECONDS
        return True

    def check_size(self, chars: int) -> None:
        if chars > MOST_CHARS and chars > self._most_chars:
            self.stop(f"size, {self._most_chars:,} characters")

    def stop(self, limit: str) -> NoReturn:
        raise TemplateLimitError(
            f"{self._name} was stopped at its limit of {limit} for one request. Mend it, or pass another with "
            "--chat-template."
        )


# Threads share a template, and each has its own render.
current_limits = ContextVar[_Limits]("limits")


class _CheckingGenerator(CodeGenerator):
    """It also writes quicker code for outputs, items and attributes, which saves the time that the checks take."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        # Jinja allows no new kinds of node. No template can write this kind, so it carries our code.
        code = nodes.EnvironmentAttribute
        for inner in list(node.find_all(nodes.Stmt)):
            if isinstance(inner, nodes.For) and not inner.recursive:
                inner.body.insert(0, nodes.ExprStmt(code(_COUNT_TURN), lineno=inner.lineno))
            elif isinstance(inner, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block | nodes.With):
                inner.body.insert(0, nodes.ExprStmt(code(f"turns = 16; {_CHECK}"), lineno=inner.lineno))
            if isinstance(inner, nodes.For) and inner.test:
                inner.test = nodes.And(code(_CHECK), inner.test, lineno=inner.lineno)
        node.set_environment(self.environment)
        self.writeline(f"from {__name__} import current_limits, monotonic")
        super().visit_Template(node, frame)

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("limits, turns = current_limits.get(), 16")

    def visit_EnvironmentAttribute(self, node: nodes.EnvironmentAttribute, frame: Frame) -> None:
        self.write(node.name)

    def visit_Assign(self, node: nodes.Assign, frame: Frame) -> None:
        super().visit_Assign(node, frame)
        if not isinstance(node.node, nodes.Const | nodes.Name | nodes.Getattr | nodes.Getitem):
            self.writeline(_CHECK)

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        if frame.eval_ctx.volatile or frame.eval_ctx.autoescape or frame.require_output_check:
            super().visit_Output(node, frame)
            return
        # Python compiles this to one f-string.
        self.start_write(frame, node)
        self.write(f"{'%s' * len(node.nodes)!r} % (")
        for child in node.nodes:
            self.visit(child, frame)
            self.write(", ")
        self.write(")")
        self.end_write(frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if not (isinstance(node.arg, nodes.Const) and type(key := node.arg.value) is str):
            super().visit_Getitem(node, frame)
            return
        self.write(f"(owner[{key!r}] if type(owner := ")
        self.visit(node.node, frame)
        self.write(f") is dict and {key!r} in owner else environment.getitem(owner, {key!r}))")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        if name in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
            return
        if name in _LOOP_ATTRIBUTES:
            value, condition = f"owner.{name}", "is LoopContext"
        else:
            value, condition = f"owner[{name!r}]", f"is dict and {name!r} in owner"
        self.write(f"({value} if type(owner := ")
        self.visit(node.node, frame)
        self.write(f") {condition} else environment.getattr(owner, {name!r}))")


def _concat(parts: Iterable[str]) -> str:
    """Many parts can be the same long string, which takes no memory until they are joined."""
    parts = list(parts)
    if len(parts) > _FEW_PARTS:
        current_limits.get().check_size(sum(map(len, parts)))
    if len(text := "".join(parts)) > MOST_CHARS:
        current_limits.get().check_size(len(text))
    return text


def _check_growth(name: str, value: Any, arguments: Sequence[Any]) -> None:
    """Before the call, as nothing can stop one that has begun. For `join`, `value` is the list."""
    size = 0
    for argument in arguments:
        if isinstance(argument, (int, str)):
            size = max(size, len(argument) if isinstance(argument, str) else argument)
    if name == "join":
        size = sum(size + len(str(item)) for item in value)
    elif name == "replace" and arguments:
        # Counting takes as long as replacing, and is rarely needed.
        text = str(value)
        size *= text.count(str(arguments[0])) if size * len(text) > MOST_CHARS else 1
    elif name in ("indent", "wordwrap", "expandtabs"):
        size *= 1 + str(value).count("\t" if name == "expandtabs" else "\n")
    elif name.startswith("format"):
        # With `%*s` or `{:{}}`, an argument is the width.
        size = size if re.search(r"%\W?\*|:\W?\{", str(value)) else 0
        size += sum(map(int, _FORMAT_WIDTH.findall(str(value))))
    current_limits.get().check_size(size)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its context first.
    at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        value = list(args[at]) if name == "join" else args[at]
        _check_growth(name, value, (*args[at + 1 :], *kwargs.values()))
        return function(*args[:at], value, *args[at + 1 :], **kwargs)

    return checked


class Sandbox(ImmutableSandboxedEnvironment):
    """A template is other people's code. Jinja's checks on each attribute would take most of a render's time."""

    code_generator_class = _CheckingGenerator
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_concat)

    def __init__(self, **options: Any) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, **options)
        for name in _GROWING.intersection(self.filters):
            self.filters[name] = _checked_filter(name, self.filters[name])
        # It writes any amount of random text in one call, and no chat template has a use for that.
        del self.globals["lipsum"]

    def render(self, template: jinja2.Template, name: str, variables: dict[str, Any]) -> str:
        """`variables` include the globals. `name` is the template's, for the error if it is stopped."""
        token = current_limits.set(limits := _Limits(name, variables))
        try:
            context = Context(self, variables, template.name, template.blocks)
            return _concat(template.root_render_func(context))
        except MemoryError:
            limits.stop("memory")
        finally:
            current_limits.reset(token)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = dict if type(obj) is SharedDict else type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja passes these for functions that take its context, and a chat template is given none.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        if type(function) is Macro:
            return function(context.eval_ctx, *args, **kwargs)
        if function is Namespace:
            return function(*args, **kwargs)
        # The sandbox wraps a string's `format`.
        method = getattr(function, "__wrapped__", function)
        if type(method) is not BuiltinMethodType:
            return super().call(context, function, *args, **kwargs)
        if method.__name__ == "join" and args:
            args = (list(args[0]), *args[1:])
            _check_growth("join", args[0], [method.__self__])
        elif method.__name__ in _GROWING:
            _check_growth(method.__name__, method.__self__, (*args, *kwargs.values()))
        return function(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if operator == "%":
                return left % right
            bits = (left.bit_length() - 1) * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                current_limits.get().stop(f"{_MOST_BITS:,} bits in a number")
        elif operator == "%":
            _check_growth("format", left, right if isinstance(right, tuple) else [right])
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int) and isinstance(repeated, str | list | tuple):
                current_limits.get().check_size(times * len(str(repeated)))
        return super().call_binop(context, operator, left, right)
