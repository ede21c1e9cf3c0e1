"""Fixes that move varying text behind the stable text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from inspector.diagnosis.causes.stretches import Extractor
from inspector.diagnosis.document import SYSTEM_ROLES, Slot, append, pieces, rewrite, slots
from inspector.logs.request import Prompt, Request


def move_to_end(requests: Sequence[Request], varying: frozenset[str]) -> list[Prompt]:
    return [append(prompt, "\n".join(taken)) if taken else prompt for prompt, taken, _ in _pulled(requests, varying)]


def put_last(requests: Sequence[Request], varying: frozenset[str]) -> list[Prompt]:
    """Within the opening turn, so that a conversation's later turns repeat it. What recurs most goes first."""
    pulled = list(_pulled(requests, varying | _rare(requests, varying)))
    times = Counter(text for _, taken, _ in pulled for text in taken)
    fixed = []
    for prompt, taken, from_system in pulled:
        rest = _opening(prompt)
        message = None if from_system or not rest or rest[-1].role in SYSTEM_ROLES else rest[-1].message
        ordered = "\n".join(sorted(taken, key=lambda text: -times[text]))
        fixed.append(append(prompt, ordered, message) if taken else prompt)
    return fixed


def _rare(requests: Sequence[Request], varying: frozenset[str]) -> set[str]:
    """What few requests have, before text that most have. A pair that shares it by chance would not show it."""
    texts = [pieces(slot.text) for request in requests for slot in _opening(request.prompt)]
    times = Counter(key for text in texts for key in {piece.key for piece in text})
    rare: set[str] = set()
    for text in filter(lambda text: any(piece.key in varying for piece in text), texts):
        gains: Counter[int] = Counter()
        for piece in text:
            gains[times[piece.key]] += piece.size * (times[piece.key] - 1)
        fixed = gains.most_common(1)[0][0]
        if 2 * fixed < len(requests):
            continue
        end = max(at for at, piece in enumerate(text) if times[piece.key] == fixed)
        rare.update(piece.key for piece in text[:end] if 2 * times[piece.key] < fixed)
    return rare


def _pulled(requests: Sequence[Request], varying: frozenset[str]) -> Iterator[tuple[Prompt, list[str], bool]]:
    """Each prompt without what varies; what was taken out; and whether any came from a system message."""
    openings = [_opening(request.prompt) for request in requests]
    extractor = Extractor((slot.text for opening in openings for slot in opening), varying)
    for request, opening in zip(requests, openings, strict=True):
        taken: list[str] = []
        texts = {slot: extractor.pull(slot.text, taken) for slot in opening}
        from_system = any(slot.role in SYSTEM_ROLES and text != slot.text for slot, text in texts.items())
        yield rewrite(request.prompt, texts), taken, from_system


def _opening(prompt: Prompt) -> list[Slot]:
    """The system messages and the first user turn: later turns are history, and stay as they are."""
    every = [slot for slot in slots(prompt) if slot.editable]
    reply = next((at for at, slot in enumerate(every) if slot.role == "assistant"), len(every))
    return [slot for at, slot in enumerate(every) if at < reply or slot.role in SYSTEM_ROLES]
