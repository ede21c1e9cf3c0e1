"""The dashboard's screen: its widgets, and what each key does. `update_loop.py` feeds it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from textual.actions import parse
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Input

from engine.errors import UserError
from inspector.logs.request import Request
from inspector.sources.monitor import Monitor
from inspector.sources.sender import Sender
from inspector.tui.keys import CALL_KEYS, KEYS, Key, bindings, overriding
from inspector.tui.prompt_actions import PromptActions
from inspector.tui.screens.dialogs import Export, Help
from inspector.tui.screens.editor import Editor
from inspector.tui.state.dashboard import DashboardState, Mode
from inspector.tui.state.rewind import rewind_to_cause
from inspector.tui.state.scope import Scope
from inspector.tui.state.trial import Trial
from inspector.tui.update_loop import UpdateLoop
from inspector.tui.widgets.header import StatusHeader
from inspector.tui.widgets.hints import Hints
from inspector.tui.widgets.inputs import Composer, SearchLine
from inspector.tui.widgets.layout import Layout
from inspector.tui.widgets.lines import Banner, Scrubber
from inspector.tui.widgets.panel import Panel
from inspector.view.search import Order

# This many presses of { or } cross the whole history.
_SCRUB_STEPS = 40
# A log that plays passes a long pause in about a second, and its entries should be seen to run out.
# The marks on the block map run out too.
_COUNTDOWN_SECONDS = 0.2


class Dashboard(Screen[None]):
    BLANK = True
    AUTO_FOCUS = ""
    ALLOW_SELECT = False
    # The help and the command palette list these.
    KEYS: ClassVar[tuple[Key, ...]] = KEYS
    BINDINGS: ClassVar[list[BindingType]] = [
        *bindings(KEYS),
        Binding("B", "to_break(1)"),
        Binding("enter", "narrow"),
        Binding("tab", "tab(1)"),
        Binding("shift+tab", "tab(-1)"),
    ]

    def __init__(self, monitor: Monitor, sender: Sender | None) -> None:
        super().__init__()
        self.state = state = DashboardState(monitor, sender, self.sync)
        self._actions = PromptActions(state)
        self._header, self._banner = StatusHeader(state, "header"), Banner(state)
        self._scrubber, self.hints = Scrubber(state, "timeline"), Hints(state)
        self._composer, self._search = Composer(state, self._actions), SearchLine(state)
        self._layout = Layout(state)
        self._panels: list[Panel] = []
        self.update_loop = UpdateLoop(state, self)

    def compose(self) -> ComposeResult:
        yield from (self._header, self._banner, self._layout, self._scrubber, self._composer, self._search, self.hints)

    def on_mount(self) -> None:
        self._panels = list(self.query(Panel))
        self._open(self.state.mode)
        self.run_worker(self.update_loop.run())
        self.set_interval(1, self._each_second)
        self.set_interval(_COUNTDOWN_SECONDS, self._count_down)
        self.app.theme_changed_signal.subscribe(self, lambda _: self.sync())

    @property
    def usable_keys(self) -> list[Key]:
        state = self.state
        keys = (
            overriding(CALL_KEYS, (key for key in self.KEYS if not key.own_cache)) if state.source.calls else self.KEYS
        )
        return [key for key in keys if not key.sends or (state.sender and not state.source.only_reports)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self.state.source.calls and any(
            key.own_cache and parse(key.action)[1:] == (action, parameters) for key in KEYS
        ):
            return False
        if action in ("step", "step_request", "scrub") and parameters == (1,):
            # Nothing comes after the live view.
            return self.state.time.past is not None
        return action != "search" or not isinstance(self.focused, Input)

    def on_descendant_focus(self) -> None:
        self.hints.sync()

    def before_draw(self) -> None:
        """Called whenever a redraw is due, even if nothing has changed."""
        if warnings := self.state.monitor.take_warnings():
            self._banner.warn(warnings)
        if (search := self.state.prompts.search) and search.postponed_move:
            with self.showing_refusals():
                self.action_next_block(search.postponed_move)

    def show_changes(self, *, panels: bool) -> None:
        self._composer.look_ahead()
        self.sync(panels=panels)

    def sync(self, *, panels: bool = True) -> None:
        self.update_loop.mark_drawn()
        if panels:
            state = self.state
            state.update()
            self.set_class(state.source.calls, "-calls")
            self.set_class(not state.sender or bool(state.lesson_lock) or state.source.only_reports, "-listening")
            self._layout.sync()
            for panel in self._panels:
                if panel.display and panel.parent and panel.parent.display:
                    panel.sync()
        for line in (self._header, self._banner, self._scrubber, self.hints):
            line.sync()

    def _each_second(self) -> None:
        """Idle times grow, and connections come and go, without any event."""
        self._header.sync()
        self._banner.sync()
        if not self.state.time.past and self.state.mode == "cache" and self.update_loop.seconds_since_draw > 0.5:
            self._layout.lru.sync()
            if self.state.selection.block is not None:
                self._layout.detail.sync()

    def _count_down(self) -> None:
        if self._layout.entries.display and not self.state.time.past:
            self._layout.entries.sync()
        if self._layout.map.is_changing and self.update_loop.seconds_since_draw > _COUNTDOWN_SECONDS:
            self._layout.map.sync()

    @contextmanager
    def showing_refusals(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.hints.say(str(error), refusal=True)

    def _send(self, request: Request | None) -> None:
        with self.showing_refusals():
            if request:
                self._actions.send(request)
                self._open("cache")

    def _open(self, mode: Mode) -> None:
        self.state.full_screen = None
        self.state.show(mode)
        self.set_focus(self._layout.main[mode])

    def on_composer_sent(self, message: Composer.Sent) -> None:
        with self.showing_refusals():
            request = self._actions.typed(message.text, message.salt)
            self._composer.field.clear()
            if message.needs_editor:
                self.app.push_screen(Editor("New prompt", request, self._actions), self._send)
            else:
                # The line keeps the focus: a next prompt typed at once would otherwise run as commands.
                self._actions.send(request)
                self.state.show("cache")

    def action_type(self) -> None:
        self._actions.check_may_type()
        self._search.close()
        self.set_focus(self._composer.field)

    def action_edit(self) -> None:
        request = self._actions.selected(to_edit=True)
        self.app.push_screen(Editor(f"Edit #{self.state.selection.prompt_id}", request, self._actions), self._send)

    def action_resend(self) -> None:
        self.hints.say(self._actions.resend())
        self._open("cache")

    def action_fix(self) -> None:
        self.hints.say(self._actions.fix())
        self._open("cache")

    def action_cancel(self) -> None:
        self._actions.cancel()

    def action_clear(self) -> None:
        self._actions.ready_sender().backend.clear()

    def action_hold(self) -> None:
        """Holds or releases the log. Where there is no log, plays or stops the history."""
        state = self.state
        if state.sender:
            state.sender.player.held ^= True
        else:
            playing = bool(state.time.past and state.time.playing)
            state.step_to(state.time.past.position if state.time.past else 0)
            state.time.playing = not playing
        self.sync()

    def action_pause(self) -> None:
        if self.state.time.past:
            self.state.time.past = None
            self.sync()
        else:
            self.state.travel(self.state.timeline.end)

    def action_step(self, by: int) -> None:
        step = self.state.timeline.step_request if self.state.source.calls else self.state.timeline.step
        self.state.step_to(step(self.state.view.position, by))

    def action_step_request(self, by: int) -> None:
        self.state.step_to(self.state.timeline.step_request(self.state.view.position, by))

    def action_scrub(self, by: int) -> None:
        timeline = self.state.timeline
        self.state.step_to(timeline.step(self.state.view.position, by * max(len(timeline.listed) // _SCRUB_STEPS, 1)))

    def action_to_break(self, by: int) -> None:
        """Goes round at either end. From the newest call, which is followed, back is the latest break."""
        state = self.state
        if not state.source.calls:
            return
        if not (breaks := [prompt for prompt in state.prompts_in_scope.values() if state.watched.missed(prompt)]):
            raise UserError("No call in the list has broken the cache.")
        numbers = [prompt.number for prompt in breaks]
        now = state.prompt.number if state.prompt and not state.selection.following else state.view.num_prompts
        at = (bisect_right(numbers, now) if by > 0 else bisect_left(numbers, now) - 1) % len(breaks)
        if not any(prompt is breaks[at] for prompt in state.prompts.listed):
            state.prompts.show_all()
        state.select_prompt(breaks[at].id)
        self.hints.say(f"Break {at + 1} of {len(breaks)}. b goes to the one before, B to the next, and D compares.")

    def action_narrow(self) -> None:
        """To the selected call's conversation, from there to its session, and from there to all calls."""
        state = self.state
        if state.mode == "cache" and (call := state.call):
            scopes = [Scope.of_calls(state.watched, call.conversation, whole_session=one) for one in (False, True)]
            wider = {scopes[0].title: scopes[1], scopes[1].title: None}
            state.narrow(wider.get(state.scope.title, scopes[0]) if state.scope else scopes[0])
            state.select_prompt(call.id)

    def action_to_cause(self) -> None:
        if self.state.source.calls and self.state.mode in ("cache", "diff"):
            self.action_to_break(-1)
            return
        message = rewind_to_cause(self.state)
        # Opening a view drops the selected block, which is the evicted one here.
        block = self.state.selection.block
        self._open("diff" if self.state.mode == "diff" else "cache")
        if block is not None:
            self.state.select_block(block)
        self.hints.say(message)

    def action_go_to(self, request: int, travels: bool = False) -> None:
        message = self.state.go_to_request(request, travels=travels)
        self._open("diff" if self.state.mode == "diff" else "cache")
        self.hints.say(message)

    def action_what_if(self) -> None:
        """Opened from a finding, it begins with that finding's fix ticked."""
        state = self.state
        if state.mode == "findings" and (finding := state.selection.finding):
            state.trial = Trial()
            state.trial.toggle(finding)
        self.action_show("what_if")

    def action_pin(self) -> None:
        selection = self.state.selection
        selection.pinned = None if selection.pinned == selection.prompt_id else selection.prompt_id
        pinned = f"#{selection.pinned} is pinned. Select another prompt, and press D to compare them."
        self.hints.say("No prompt is pinned." if selection.pinned is None else pinned)
        self.sync()

    def action_full_screen(self) -> None:
        state = self.state
        panel = self.focused if isinstance(self.focused, Panel) else self._layout.main[state.mode]
        state.full_screen = None if state.full_screen else panel.id
        self.sync()

    def action_tab(self, by: int) -> None:
        """On the full screen there is no other panel to go to, and keys would land in the line that sends prompts."""
        if self.state.full_screen and isinstance(self.focused, Panel):
            self.state.full_screen = self._layout.beside(self.focused, by).id
            self.sync()
        else:
            (self.focus_next if by > 0 else self.focus_previous)()

    def action_follow(self) -> None:
        self.state.follow()

    def action_show(self, mode: Mode) -> None:
        self.app.clear_notifications()
        if mode == "diff" and self.state.prompt:
            # It would otherwise move on to each new prompt while it is being read.
            self.state.selection.following = False
        elif mode == "overview":
            self.state.scope = None
        self._open("cache" if self.state.mode == mode else mode)

    def action_misses_only(self) -> None:
        self.state.prompts.misses_only ^= True
        if (prompt := self.state.prompt) and self.state.prompts.misses_only and not self.state.watched.missed(prompt):
            self.state.selection.following = True
        self._open("cache")

    def action_search(self, text: str = "") -> None:
        # The diff stays open to go to a prompt by its number, and the tree stays open for a search.
        self._open(self.state.mode if self.state.mode == ("diff" if text else "tree") else "cache")
        self._search.open(text)

    def action_filter(self, word: str) -> None:
        """Adds a filter such as `tenant:acme` to the search, replacing any of the same name."""
        self.state.find(self.state.prompts.query.with_filter(word))
        self._open("cache")

    def action_next_block(self, by: int) -> None:
        state = self.state
        if not (search := state.prompts.search):
            raise UserError("Press / to search first.")
        search.postponed_move = 0 if search.has_run else by
        if not search.has_run:
            return
        if not (found := search.blocks):
            raise UserError("No block matches.")
        at = -1 if state.selection.block is None else state.selection.block
        state.select_block(found[(bisect_right(found, at) if by > 0 else bisect_left(found, at) - 1) % len(found)])

    def action_sort(self, order: Order | None = None) -> None:
        orders = list(Order)
        self.state.prompts.order = order or orders[(orders.index(self.state.prompts.order) + 1) % len(orders)]
        self._open("cache")
        if self.state.prompts.listed and self.state.prompts.order is not Order.ARRIVAL:
            self.state.select_prompt(self.state.prompts.listed[0].id)

    def action_zoom(self, by: int) -> None:
        self._layout.map.zoom(by)

    def action_export(self) -> None:
        prompts = list(self.state.prompts.listed)
        if self.state.source.predicts:
            # A request that the real server refused reached no cache.
            prompts = [prompt for prompt in prompts if prompt.status != "refused"]
        if not prompts:
            raise UserError("No prompt is listed, so there is nothing to export.")
        self.app.push_screen(Export(prompts, self.state.watched), lambda done: self.hints.say(done or ""))

    def action_back(self) -> None:
        """Leaves the first of these: the input line, the full screen, the selected block, the view, the filters."""
        state, mode = self.state, self.state.mode
        self._banner.next_warning()
        if self._search.has_focus_within:
            state.find("")
        elif state.full_screen:
            self.action_full_screen()
            return
        elif state.selection.block is None and self.focused is self._layout.main[mode]:
            if mode == "cache":
                state.narrow(None)
            mode = "cache"
        self._search.close()
        self._open(mode)

    def action_leave_search(self) -> None:
        self._search.close()
        self.set_focus(self._layout.main[self.state.mode])

    def action_help(self) -> None:
        self.app.push_screen(Help(self.usable_keys, calls=self.state.source.calls))
