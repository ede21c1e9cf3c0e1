"""What the lessons' picture shows: prompts as rows of blocks, with their tokens and keys. `drawing` lays it out."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

if TYPE_CHECKING:
    from engine.text.tokenizer import Tokenizer

# Five boxes fit in 80 columns. A longer prompt shows this many at each end, and one box for all between.
_AT_EACH_END = 2
_KEY_DIGITS = 6
CHAINED = "key = hash(the key before it, the block's tokens)"


class Look(Enum):
    HIT = auto()
    COMPUTED = auto()
    # Computed, and not cached.
    UNCACHED = auto()
    # Before the learner has predicted it.
    UNKNOWN = auto()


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

    def unanswered(self) -> "Picture":
        """To predict from: the tokens, without what became of them."""
        known = len(self.chains) - self.asks_about
        return replace(self, chains=[*self.chains[:known], *map(_unanswered, self.chains[known:])])


def _unanswered(chain: Chain) -> Chain:
    key = "?" if any(box.key for box in chain.boxes) else ""
    state = "?" if any(box.state for box in chain.boxes) else ""
    boxes = [replace(box, look=Look.UNKNOWN, outcome="?", key=key, state=state) for box in chain.boxes]
    return replace(chain, summary="", boxes=boxes)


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
        boxes.append(Box(f"block {at}", texts[at * block_size :][:block_size], look, outcome, key.hex()[:_KEY_DIGITS]))
    if rest := texts[len(keys) * block_size :]:
        boxes.append(Box("partial", rest, Look.UNCACHED, "not cached"))
    return Chain(name, f"{cached_tokens} of {len(ids)} tokens hit", boxes, salt or "root")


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
    shortened = [replace(chain, boxes=_shortened(chain.boxes)) for chain in chains]
    return Picture(title, shortened, caption, asks_about=asks_about, labels=labels)


def _marked(chain: Chain, same: set[int]) -> Chain:
    """With each token marked as differing whose position is not in `same`."""
    boxes, start = [], 0
    for box in chain.boxes:
        boxes.append(replace(box, differing=[at for at in range(len(box.tokens)) if start + at not in same]))
        start += len(box.tokens)
    return replace(chain, boxes=boxes)


def _shortened(boxes: Sequence[Box]) -> Sequence[Box]:
    between = boxes[_AT_EACH_END:-_AT_EACH_END]
    if len(between) < 2:
        return boxes
    hits = sum(box.look is Look.HIT for box in between)
    outcome = f"{hits} of {len(between)} hit" if 0 < hits < len(between) else between[-1].outcome
    middle = Box(f"{len(between)} blocks", ["⋯"], between[-1].look, outcome, "⋯")
    return [*boxes[:_AT_EACH_END], middle, *boxes[-_AT_EACH_END:]]
