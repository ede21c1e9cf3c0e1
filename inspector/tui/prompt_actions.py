"""Sends the prompts that the user types, edits, resends or fixes. Each refusal is a UserError to show."""

from engine.errors import UserError
from inspector.logs.request import Hashes, Request
from inspector.sources.sender import Sender
from inspector.tui.state.dashboard import DashboardState
from inspector.view.preview import Preview
from inspector.view.prompt_fix import fix_prompt


class PromptActions:
    def __init__(self, state: DashboardState) -> None:
        self._state = state
        # The latest request that we sent, with its id: it is selected before its events have come back.
        self._sent: tuple[int, Request] | None = None

    def check_may_type(self) -> None:
        """Typing is allowed while the model loads, though sending is not."""
        state = self._state
        if state.monitor.is_recording:
            raise UserError("This is a recording, so nothing can be sent.")
        if state.sender is None:
            raise UserError("This dashboard only listens. Send prompts to the server itself.")
        if state.lesson_lock:
            raise UserError(state.lesson_lock)

    def ready_sender(self) -> Sender:
        """Raises UserError if nothing can be sent now."""
        self.check_may_type()
        state = self._state
        if state.timeline.live.failure:
            raise UserError("The engine has stopped. Press q to quit.")
        if not state.watched.ready:
            raise UserError("The model is still loading.")
        assert state.sender is not None
        return state.sender

    def typed(self, text: str, salt: str | None) -> Request:
        sender = self.ready_sender()
        if not (self._state.watched.decodes or self._state.source.only_reports):
            raise UserError("This log has ids of a tokenizer that we do not know. To type prompts, pass its --model.")
        return sender.typed(text, salt)

    def selected(self, *, to_edit: bool = False) -> Request:
        self.ready_sender()
        prompt = self._state.prompt
        if prompt is None and self._sent and self._sent[0] == self._state.selection.prompt_id:
            return self._sent[1]
        if prompt is None or prompt.request is None:
            raise UserError("Select a prompt first.")
        if to_edit and isinstance(prompt.request.prompt, Hashes):
            raise UserError("A hash trace has no text to edit.")
        return prompt.request

    def preview(self, request: Request) -> Preview | str:
        """What the request would match, or the reason why that cannot be told."""
        try:
            return self.ready_sender().preview(request)
        except UserError as error:
            return str(error)

    def send(self, request: Request) -> None:
        self._sent = (self.ready_sender().send(request), request)
        self._select_sent(self._sent[0])

    def resend(self) -> str:
        """Returns what was done, as the selection may have moved on to a new prompt just before the key."""
        request, number = self.selected(), self._state.selection.prompt_id
        self.send(request)
        return f"#{number} is sent again, as #{self._state.selection.prompt_id}."

    def fix(self) -> str:
        """Returns what was done."""
        state, sender = self._state, self.ready_sender()
        # Raises if there is no selection.
        self.selected()
        report = state.prompt.report if state.prompt else None
        found = report and fix_prompt(report, state.watched.encoder, state.block_size)
        if not (found and report):
            raise UserError("This prompt has no automatic fix. Press e to edit it, or r to resend it.")
        if found.shared_tokens <= report.cached_tokens:
            raise UserError("The automatic fix gains nothing for this prompt. Press e to edit it.")
        if sender.preview(found.request).cached_tokens >= found.shared_tokens:
            self._select_sent(number := sender.send(found.request, wait=True))
            return f"#{report.index} is sent again, fixed, as #{number}."
        # No prompt has had the fixed prefix yet, so this one alone would miss again.
        first, number = sender.send(found.earlier, wait=True), sender.send(found.request, wait=True)
        self._select_sent(number)
        return (
            f"#{report.index} is sent again, fixed, as #{number}. So that it has something to hit, the earlier "
            f"#{found.earlier.index} goes first, fixed too, as #{first}."
        )

    def cancel(self) -> None:
        state = self._state
        if state.selection.prompt_id is None or state.selection.prompt_id not in state.timeline.live.active:
            raise UserError("The selected prompt is not running.")
        self.ready_sender().backend.cancel(state.selection.prompt_id)

    def _select_sent(self, number: int) -> None:
        """Selects the prompt that the user sent, and stops following, which would move on to the log's next prompt."""
        state = self._state
        state.time.past = state.selection.preview = None
        state.narrow(None)
        state.select_prompt(number)
