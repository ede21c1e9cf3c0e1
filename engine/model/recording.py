"""The torch calls of one forward pass, made again on other inputs of the same shapes.

A decoding step spends much of the host's time in the Python between those calls, such as modules and decorators.
`torch.compile` would remove that too, but takes many seconds for each batch size, and `torch.jit.trace` is deprecated.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils.weak import WeakIdKeyDictionary

# Calls whose answer is the same for all inputs of one shape. `__get__` reads an attribute, such as `shape` or `dtype`.
_ASKS_THE_SHAPE = frozenset({"__get__", "__len__", "dim", "numel", "size"})


class _Call(NamedTuple):
    """The numbers are places in a list of values."""

    function: Callable[..., Any]
    args: list[int]
    kwargs: int
    result: int
    # What no later call reads, so that its memory can be used again.
    last_read: list[int]


class Recording(NamedTuple):
    calls: list[_Call]
    # Weights and other constants, and None in the place of each result. The inputs come before them.
    values: list[Any]
    output: int

    def replay(self, *inputs: object) -> Tensor:
        values: list[Any] = [*inputs, *self.values]
        for function, args, kwargs, result, last_read in self.calls:
            values[result] = function(*[values[place] for place in args], **values[kwargs])
            for place in last_read:
                values[place] = None
        output: Tensor = values[self.output]
        return output


def record(forward: Callable[..., Tensor], *inputs: Tensor | Callable[..., Tensor]) -> tuple[Tensor, Recording | None]:
    """Runs `forward`. An input that is a function is recorded as one call, so a replay can be given another.

    There is no recording if `forward` read a tensor's values, as what it did next may depend on them.
    """
    recorder = _Recorder(inputs)
    given = [partial(handle_torch_function, _apply, (), item) if callable(item) else item for item in inputs]
    with recorder:
        output = forward(*given)
    if recorder.read_values:
        return output, None
    needed = {recorder.places[output]}
    for call in reversed(recorder.calls):
        call.last_read.extend({*call.args, call.kwargs} - needed)
        needed.update(call.last_read)
    return output, Recording(recorder.calls, recorder.values[len(inputs) :], recorder.places[output])


def _apply(function: Callable[..., Tensor], *args: object) -> Tensor:
    # `torch.compile` cannot follow `operator.call`.
    return function(*args)


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[object]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.values: list[Any] = [None] * len(inputs)
        # Of the inputs, and of the tensors made so far.
        self.places = WeakIdKeyDictionary()
        for place, item in enumerate(inputs):
            self.places[item] = place
        self.read_values = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.places[result] = self._note(func, args, kwargs)
        elif isinstance(result, tuple) and result and isinstance(result[0], Tensor):
            whole = self._note(func, args, kwargs)
            for at, part in enumerate(result):
                self.places[part] = self._add_call(operator.itemgetter(at), [whole], self._constant({}))
        elif func.__name__ == "__setitem__":
            self._note(func, args, kwargs)
        elif func.__name__ not in _ASKS_THE_SHAPE and self._varies(args):
            self.read_values = True
        return result

    def _varies(self, value: object) -> bool:
        return any(map(self._varies, value)) if isinstance(value, tuple | list) else value in self.places

    def _note(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> int:
        pairs = list((kwargs or {}).items())
        keywords = self._note(dict, [pairs]) if self._varies(pairs) else self._constant(dict(pairs))
        return self._add_call(function, [self._place_of(arg) for arg in args], keywords)

    def _place_of(self, value: object) -> int:
        if not self._varies(value):
            return self._constant(value)
        return self._note(lambda *items: items, value) if isinstance(value, tuple | list) else self.places[value]

    def _add_call(self, function: Callable[..., Any], args: list[int], kwargs: int) -> int:
        self.calls.append(_Call(function, args, kwargs, self._constant(None), []))
        return self.calls[-1].result

    def _constant(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1
