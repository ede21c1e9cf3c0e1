"""Adds text to the end of requests, and leaves it there in the later turns of their conversations."""

from collections.abc import Iterator, Sequence

from inspector.diagnosis.alignment import Alignment, align
from inspector.diagnosis.cause import Traffic
from inspector.diagnosis.document import append, last_input
from inspector.logs.request import Prompt, Request


def turns(traffic: Traffic) -> Iterator[tuple[Request, int | None, Alignment | None]]:
    """Each request, with its predecessor's place in the list and how the two line up, if it has one."""
    places = {request.index: at for at, request in enumerate(traffic.requests)}
    for at, request in enumerate(traffic.requests):
        before = places.get(traffic.previous.get(request.index, -1), at)
        alignment = align(traffic.requests[before], request) if before < at else None
        yield request, before if alignment else None, alignment


class Appender:
    """Takes the requests of one `Traffic` in order."""

    def __init__(self) -> None:
        # For each request, what was added to each of its messages.
        self._added: list[dict[int, str]] = []

    def add(self, prompt: Prompt, texts: Sequence[str], before: int | None = None) -> Prompt:
        """`before` is its predecessor's place. What was added to the predecessor stays on the same messages.

        Messages are counted from the end of the system prompt, which a fix may have made shorter or longer.
        """
        added = dict(self._added[before]) if before is not None else {}
        if texts:
            at = last_input(prompt)
            added[at] = "\n".join(filter(None, (added.get(at), *texts)))
        self._added.append(added)
        for at, text in added.items():
            prompt = append(prompt, text, at)
        return prompt


def only_grows(alignment: Alignment | None) -> bool:
    """Whether all the earlier request's messages are still in their places, but for any at its very end."""
    if alignment is None:
        return False
    pairs = [pair for pair in alignment.pairs if pair.old is not alignment.reply]
    while pairs and not pairs[-1].new:
        pairs.pop()
    return all(old and new for old, new in pairs)
