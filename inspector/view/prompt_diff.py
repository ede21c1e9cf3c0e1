"""Two prompts as the model sees them, lined up by message, then by line, then by word."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise, zip_longest

from msgspec import Struct

from engine.text.chat import Chat
from inspector.diagnosis.document import texts_in
from inspector.diagnosis.excerpt import shared_start
from inspector.prompts.prefix_index import shared_ids
from inspector.view.prompts import PromptView

# Chinese, Japanese and Thai have no spaces, so there each character is a word.
_WORD = re.compile(r"[^\W\u0e00-\u0e7f\u2e80-\u9fff]+|\s+|.", re.DOTALL)
# Lining up is quadratic. Beyond this many words or lines, all between the common start and end counts as changed.
_MOST_ALIGNED = 2000
# A message is found in the prompt by this many characters at each of its ends.
_PROBE = 40

# The characters `start:end` of one side's text.
Span = tuple[int, int]


class DiffSide(Struct, frozen=True):
    request: int
    text: str
    # Where each block but the first begins.
    edges: list[int]

    def edges_in(self, span: Span) -> list[int]:
        return self.edges[bisect_left(self.edges, span[0]) : bisect_left(self.edges, span[1])]


class LinePair(Struct, frozen=True):
    """A line of each side, or of one."""

    spans: tuple[Span | None, Span | None]
    # What differs within each.
    changes: tuple[Sequence[Span], Sequence[Span]] = ((), ())


class MessagePair(Struct, frozen=True):
    """A message of each side, or of one."""

    titles: tuple[str, str]
    lines: list[LinePair]


class PromptDiff(Struct, frozen=True):
    sides: tuple[DiffSide, DiffSide]
    messages: list[MessagePair]
    shared_tokens: int
    # The first character that differs. None if one prompt only goes on from the other.
    parts_at: int | None


def prompt_diff(old: PromptView, new: PromptView, blocks_of: Callable[[PromptView], list[str]]) -> PromptDiff:
    """`blocks_of` gives the text of each block. It can run on a thread."""
    a, b = (_side(prompt.id, blocks_of(prompt)) for prompt in (old, new))
    old_messages, new_messages = _messages(a.text, old), _messages(b.text, new)
    messages = []
    old_spans, new_spans = [span for _, span in old_messages], [span for _, span in new_messages]
    for left, right in _aligned(a.text, old_spans, b.text, new_spans):
        old_title, old_span = ("", None) if left is None else old_messages[left]
        new_title, new_span = ("", None) if right is None else new_messages[right]
        old_lines, new_lines = _lines(a.text, old_span), _lines(b.text, new_span)
        lines = _aligned(a.text, old_lines, b.text, new_lines)
        pairs = ((None if x is None else old_lines[x], None if y is None else new_lines[y]) for x, y in lines)
        messages.append(MessagePair((old_title, new_title), [_line(a.text, x, b.text, y) for x, y in pairs]))
    at = shared_start(a.text, b.text)
    shared = shared_ids(old.token_ids, new.token_ids) * (new.tokenized.tokens_per_id if new.tokenized else 1)
    return PromptDiff((a, b), messages, shared, at if at < min(len(a.text), len(b.text)) else None)


def _side(request: int, blocks: list[str]) -> DiffSide:
    return DiffSide(request, "".join(blocks), list(accumulate(map(len, blocks[:-1]))))


def _messages(text: str, prompt: PromptView) -> list[tuple[str, Span]]:
    """Each message's title and span, with its template text. A message that the template rewrote joins the last."""
    chat = prompt.request.prompt if prompt.request else None
    starts, done = list[tuple[str, int]](), 0
    for number, message in enumerate(chat.messages if isinstance(chat, Chat) else ()):
        content = "\n".join(texts_in([message])[:1]).strip()
        if content and (found := text.find(content[:_PROBE], done)) >= 0:
            # Begin at the line that names its role, or else after the line that closes the previous message.
            named = text.rfind(str(message.get("role")), done, found)
            start = (text.rfind("\n", done, named) if named >= 0 else text.find("\n", done, found - 1)) + 1 or done
            starts.append((f"message {number}: {message.get('role')}", start if starts else 0))
            last = text.find(content[-_PROBE:], max(found + len(content) - 2 * _PROBE, found))
            done = found + 1 if last < 0 else last + len(content[-_PROBE:])
    if starts and (closed := text.find("\n", done, len(text) - 1) + 1):
        starts.append(("the generation prompt", closed))
    starts = starts or [("the prompt", 0)]
    return [(title, (start, end)) for (title, start), (_, end) in pairwise([*starts, ("", len(text))])]


def _lines(text: str, span: Span | None) -> list[Span]:
    lengths = map(len, re.findall(r"[^\n]*\n|[^\n]+", text[slice(*span)])) if span else ()
    return list(pairwise(accumulate(lengths, initial=span[0] if span else 0)))


def _aligned(a: str, in_a: list[Span], b: str, in_b: list[Span]) -> Iterator[tuple[int | None, int | None]]:
    """Pairs of indexes into the two lists of spans. Spans that differ are paired in their order."""
    for _, *ends in _opcodes([a[slice(*span)] for span in in_a], [b[slice(*span)] for span in in_b]):
        yield from zip_longest(range(*ends[:2]), range(*ends[2:]))


def _opcodes(a: list[str], b: list[str]) -> list[tuple[bool, int, int, int, int]]:
    """Stretches of the two, each with whether they are equal."""
    most = min(len(a), len(b))
    head = next((at for at in range(most) if a[at] != b[at]), most)
    tail = next((at for at in range(most - head) if a[-1 - at] != b[-1 - at]), most - head)
    x, y = a[head : len(a) - tail], b[head : len(b) - tail]
    found = SequenceMatcher(None, x, y, autojunk=False).get_opcodes() if len(x) + len(y) <= _MOST_ALIGNED else None
    middle = [
        (tag == "equal", head + i, head + j, head + k, head + m)
        for tag, i, j, k, m in found or [("replace", 0, len(x), 0, len(y))]
    ]
    return [(True, 0, head, 0, head), *middle, (True, len(a) - tail, len(a), len(b) - tail, len(b))]


def _line(a: str, a_span: Span | None, b: str, b_span: Span | None) -> LinePair:
    if a_span is None or b_span is None:
        return LinePair((a_span, b_span), ([a_span] if a_span else [], [b_span] if b_span else []))
    words = _WORD.findall(a, *a_span), _WORD.findall(b, *b_span)
    left = list(accumulate(map(len, words[0]), initial=a_span[0]))
    right = list(accumulate(map(len, words[1]), initial=b_span[0]))
    changes: list[tuple[Span, Span]] = []
    for is_equal, i, j, k, m in _opcodes(*words):
        if not is_equal and (i < j or k < m):
            # A space or a short word in common would only cut one change into many.
            joins = changes and left[i] - changes[-1][0][1] <= 4
            first, second = (span[0] for span in changes.pop()) if joins else (left[i], right[k])
            changes.append(((first, left[j]), (second, right[m])))
    return LinePair((a_span, b_span), ([x for x, _ in changes], [y for _, y in changes]))
