"""What is selected, and the blocks that go with it."""

from dataclasses import dataclass, field

from inspector.analysis.finding import Finding
from inspector.view.groups import Group, GroupBy
from inspector.view.preview import Preview


@dataclass(slots=True)
class Selection:
    prompt_id: int | None = None
    # While a block, a run of them or a finding is selected, the detail panel shows it in place of the prompt.
    block: int | None = None
    run_key: bytes | None = None
    finding: Finding | None = None
    # In the overview.
    group_by: GroupBy = GroupBy.APPLICATION
    group: Group | None = None
    # The prompt that others are compared with, in place of their nearest earlier one.
    pinned: int | None = None
    # What the prompt being typed would match.
    preview: Preview | None = None
    # Whether it moves to each new prompt.
    following: bool = True
    # How often the user has asked to follow. Each time, the events panel scrolls to its end.
    follows: int = 0
    # Worked out before each redraw: the prompt's blocks by position, the blocks to light, and the block's place in
    # the eviction order.
    resident: dict[int, int] = field(default_factory=dict)
    lit: frozenset[int] = frozenset()
    place_in_line: int | None = None
