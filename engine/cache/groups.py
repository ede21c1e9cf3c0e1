"""vLLM's KV cache groups. A hybrid model's layers keep every token, a window of tokens, or one recurrent state."""

import re
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import groupby, repeat, takewhile

from msgspec import Struct

from engine.cache.keys import blocks_for
from engine.errors import UserError

# Several times what any known model has.
_MOST_GROUPS = 256
# A hash; or in a replay, a number.
Key = bytes | int
# What a block is found under: its key, and on a hybrid model its group's number too.
Name = Key | tuple[int, Key]


class Keeps(Enum):
    ALL = "full"
    WINDOW = "window"
    STATE = "mamba"


class Group(Struct, frozen=True):
    """Layers that share one block table."""

    keeps: Keeps
    window: int = 0

    def __str__(self) -> str:
        return f"window:{self.window}" if self.keeps is Keeps.WINDOW else self.keeps.value

    def needed(self, num_blocks: int, block_size: int) -> range:
        """The positions that it must have, for a request to resume after this many blocks."""
        if self.keeps is Keeps.ALL:
            return range(num_blocks)
        reach = 1 if self.keeps is Keeps.STATE else blocks_for(self.window - 1, block_size)
        return range(max(num_blocks - reach, 0), num_blocks)


FULL, MAMBA = Group(Keeps.ALL), Group(Keeps.STATE)
Groups = tuple[Group, ...]


def parse_groups(text: str) -> Groups:
    """From `window:128,full`."""
    groups = []
    for word in text.lower().replace(" ", "").split(","):
        if found := re.fullmatch(r"window:0*([2-9]|[1-9][0-9]{1,8})", word):
            groups.append(Group(Keeps.WINDOW, int(found[1])))
        elif word in ("full", "mamba"):
            groups.append(Group(Keeps(word)))
        else:
            raise UserError(
                f"'{word[:40]}' is no KV group. Each is full, mamba or window:W with W of 2 or more, as in "
                "--kv-groups window:128,full."
            )
    if len(groups) > _MOST_GROUPS:
        raise UserError(f"--kv-groups takes at most {_MOST_GROUPS} groups.")
    return tuple(groups)


def groups_text(groups: Groups) -> str:
    """For a person, as in `6 × window:512, full`."""
    runs = ((group, len(list(run))) for group, run in groupby(groups))
    return ", ".join(f"{count} × {group}" if count > 1 else str(group) for group, count in runs)


def longest_hit(
    groups: Groups, block_size: int, keys: Sequence[Key], has: Callable[[Name], bool]
) -> tuple[int, int | None]:
    """How many of these blocks every group can serve; and how many full attention has, if the model has any."""
    in_full = min(
        (
            len(list(takewhile(has, zip(repeat(number), keys))))
            for number, group in enumerate(groups)
            if group.keeps is Keeps.ALL
        ),
        default=None,
    )
    others = [(number, group) for number, group in enumerate(groups) if group.keeps is not Keeps.ALL]
    hit = len(keys) if in_full is None else in_full
    while True:
        wanted = ((number, at) for number, group in others for at in reversed(group.needed(hit, block_size)))
        gap = next((at for number, at in wanted if not has((number, keys[at]))), None)
        if gap is None:
            return hit, in_full
        # Every hit between there and here needs the missing block too.
        hit = gap
