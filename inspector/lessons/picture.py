"""What the lessons' picture shows: prompts as rows of blocks, with their tokens and keys. `drawing` lays it out."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from itertools import pairwise
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from inspector.diagnosis.excerpt import shared_items

if TYPE_CHECKING:
    from engine.text.tokenizer import Tokenizer

# This many boxes fit in 80 columns.
_MOST_BOXES = 5
_KEY_DIGITS = 6
CHAINED = "key = hash(the key before it, the block's tokens)"


class Look(Enum):
    HIT = auto()
    COMPUTED = auto()
    # Computed, and not cached.
    UNCACHED = auto()
    # In the pool, and used by no request.
    CACHED = auto()
    # Evicted, or hit when it should not have been.
    BAD = auto()
    REPLY = auto()
    # Before the learner has predicted it.
    UNKNOWN = auto()
    # No box, but its place in the row. Its `name` is the line that crosses it: one of │ ├ ╰ ─, or an arrow's label.
    GAP = auto()


class Box(Struct, frozen=True):
    """A block, or another stretch of a prompt."""

    name: str
    tokens: Sequence[str]
    look: Look
    # What became of it, in a word or two.
    outcome: str
    key: str = ""
    # The places of the tokens that the other prompt in the picture lacks.
    differing: Sequence[int] = ()
    # For a hybrid model: what became of the Mamba state at its end.
    state: str = ""
    # For a hosted cache: whether a breakpoint stands at its end.
    has_breakpoint: bool = False
    # In a tree: whether an arrow leads to the next box, and whether a later row branches off after it.
    leads_on: bool = False
    forks: bool = False


def gap_box(line: str = "") -> Box:
    return Box(line, (), Look.GAP, "")


class Chain(Struct, frozen=True):
    name: str
    # Its figures, which would give a prediction away.
    summary: str
    boxes: Sequence[Box]
    # What the first key is made from. Empty where a key is not made from the one before it.
    root: str = ""


class Picture(Struct, frozen=True):
    title: str
    chains: Sequence[Chain]
    caption: str = CHAINED
    # The names of the rows that hold the tokens and the outcomes.
    rows: tuple[str, str] = ("tokens", "KV")
    # How many of the prompts, from the last back, the step asks about.
    asks_about: int = 1
    # Its parts, each with what it is. They stand under it where there is room.
    labels: Sequence[tuple[str, str]] = ()

    @property
    def is_compact(self) -> bool:
        """More than two prompts have their names beside them, and no keys."""
        return len(self.chains) > 2

    def unanswered(self) -> "Picture":
        """To predict from: the tokens, without what became of them."""
        known = len(self.chains) - self.asks_about
        return replace(self, chains=[*self.chains[:known], *map(_unanswered, self.chains[known:])])


def _unanswered(chain: Chain) -> Chain:
    key = "?" if any(box.key for box in chain.boxes) else ""
    state = "?" if any(box.state for box in chain.boxes) else ""
    boxes = []
    for box in chain.boxes:
        tokens = () if box.look is Look.REPLY else box.tokens
        hidden = replace(box, tokens=tokens, look=Look.UNKNOWN, outcome="?", key=key, state=state)
        boxes.append(box if box.look in (Look.GAP, Look.UNKNOWN) else hidden)
    return replace(chain, summary="", boxes=boxes)


def key_text(key: bytes) -> str:
    return key.hex()[:_KEY_DIGITS]


def token_texts(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    return [tokenizer.decode_span(ids, at, at + 1) for at in range(len(ids))]


def chain_of(
    name: str,
    tokenizer: "Tokenizer",
    block_size: int,
    ids: Sequence[int],
    keys: Sequence[bytes],
    cached_tokens: int,
    salt: str | None = None,
) -> Chain:
    """`keys` has one for each full block."""
    texts, boxes = token_texts(tokenizer, ids), []
    for at, key in enumerate(keys):
        look, outcome = (Look.HIT, "hit") if at * block_size < cached_tokens else (Look.COMPUTED, "computed")
        boxes.append(Box(f"block {at}", texts[at * block_size :][:block_size], look, outcome, key_text(key)))
    if rest := texts[len(keys) * block_size :]:
        boxes.append(Box("partial", rest, Look.UNCACHED, "not cached"))
    return Chain(name, f"{cached_tokens:,} of {len(ids):,} tokens hit", boxes, salt or "root")


def picture_of(
    title: str, *chains: Chain, caption: str = CHAINED, asks_about: int = 1, labels: Sequence[tuple[str, str]] = ()
) -> Picture:
    """A picture of one prompt; or of two, with the tokens marked in which they differ."""
    if len(chains) == 2:
        old, new = ([token for box in chain.boxes for token in box.tokens] for chain in chains)
        runs = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        old_same = {run.a + at for run in runs for at in range(run.size)}
        new_same = {run.b + at for run in runs for at in range(run.size)}
        chains = (_marked(chains[0], old_same), _marked(chains[1], new_same))
    return Picture(title, _shortened(chains), caption, asks_about=asks_about, labels=labels)


def branched(chains: Sequence[Chain]) -> list[Chain]:
    """As a tree: the leading boxes that a chain shares with the one above it are drawn only once."""
    shared = [0, *(shared_items(above.boxes, below.boxes) for above, below in pairwise(chains))]
    tree = []
    for row, chain in enumerate(chains):
        boxes = []
        for depth, box in enumerate(chain.boxes, 1):
            forks_below = next((later for later in shared[row + 1 :] if later <= depth), 0) == depth
            if depth > shared[row]:
                boxes.append(replace(box, leads_on=depth < len(chain.boxes), forks=forks_below))
            elif depth == shared[row]:
                boxes.append(gap_box("├" if forks_below else "╰"))
            else:
                boxes.append(gap_box("│" if forks_below else ""))
        tree.append(replace(chain, boxes=boxes))
    return tree


def _marked(chain: Chain, same: set[int]) -> Chain:
    """With each token marked as differing whose position is not in `same`."""
    boxes, start = [], 0
    for box in chain.boxes:
        boxes.append(replace(box, differing=[at for at in range(len(box.tokens)) if start + at not in same]))
        start += len(box.tokens)
    return replace(chain, boxes=boxes)


def _shortened(chains: Sequence[Chain]) -> Sequence[Chain]:
    """Long prompts keep their first box, the one where they part, and their last. Each run between becomes one."""
    if all(len(chain.boxes) <= _MOST_BOXES for chain in chains):
        return chains
    differing = [at for chain in chains for at, box in enumerate(chain.boxes) if box.differing]
    parting = min(differing, default=sum(box.look is Look.HIT for box in chains[-1].boxes))
    starts = sorted({0, 1, parting, parting + 1})
    shortened = []
    for chain in chains:
        last = len(chain.boxes) - 1
        edges = [*(start for start in starts if start < last), last, last + 1]
        shortened.append(replace(chain, boxes=[_merged(chain.boxes[start:end]) for start, end in pairwise(edges)]))
    return shortened


def _merged(boxes: Sequence[Box]) -> Box:
    """It has the text of the first, and the key of the last."""
    if len(boxes) == 1:
        return boxes[0]
    first, last, hits = boxes[0], boxes[-1], sum(box.look is Look.HIT for box in boxes)
    outcome = f"{hits} of {len(boxes)} hit" if 0 < hits < len(boxes) else last.outcome
    return Box(f"{len(boxes)} blocks", [*first.tokens, ""], last.look, outcome, last.key, first.differing)
