"""The part of the traffic that every panel is narrowed to: a group of the overview, or a finding's prompts."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence

from inspector.view.blocks import Block
from inspector.view.cache import CacheView
from inspector.view.calls import Conversation
from inspector.view.findings import Ranking
from inspector.view.groups import RequestGroup
from inspector.view.prompts import PromptView
from inspector.view.timeline import Timeline
from inspector.view.watched_cache import WatchedCache


class Scope:
    def __init__(self, title: str, admits: Callable[[PromptView], bool]) -> None:
        self.title, self._admits = title, admits
        # Its prompts at the moment on show, in order.
        self.prompts: dict[int, PromptView] = {}
        # The numbers of its requests' events, and the first event that has not been checked yet.
        self._events, self._looked_to = array("q"), 0
        self._ranking = (Ranking(), Ranking())

    @staticmethod
    def of_group(group: RequestGroup) -> "Scope":
        by, key = group.by, group.key
        return Scope(group.title, lambda prompt: prompt.report is not None and by.key(prompt.report) == key)

    @staticmethod
    def of_calls(watched: WatchedCache, conversation: Conversation, *, whole_session: bool) -> "Scope":
        def admits(prompt: PromptView) -> bool:
            if (call := watched.call(prompt)) is None:
                return False
            return (
                call.conversation.session == conversation.session
                if whole_session
                else call.conversation == conversation
            )

        return Scope(
            f"session {conversation.session_label}" if whole_session else f"conversation {conversation.label}", admits
        )

    def update(self, view: CacheView) -> None:
        self.prompts = {prompt.id: prompt for prompt in view.prompts.values() if self._admits(prompt)}

    def has_block(self, block: Block) -> bool:
        users = (block.computed_by, block.last_holder, *block.holders, *block.hit_by)
        return bool(block.content or block.holders) and any(map(self.prompts.__contains__, users))

    def ranking(self, whole: Ranking) -> Ranking:
        if self._ranking[0] is not whole:
            self._ranking = whole, whole.within(self.prompts)
        return self._ranking[1]

    def events(self, timeline: Timeline) -> Sequence[int]:
        """The numbers of the listed events that belong to its requests."""
        listed, live = timeline.listed, timeline.live
        for number in listed[bisect_left(listed, self._looked_to) :]:
            prompt = live.prompts.get(getattr(timeline.entry(number).event, "request", -1))
            if prompt and prompt.status == "queued":
                # A request's group is known only once it is admitted.
                break
            if prompt and self._admits(prompt):
                self._events.append(number)
            self._looked_to = number + 1
        del self._events[: bisect_left(self._events, timeline.start)]
        return self._events[:]
