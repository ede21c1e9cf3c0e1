"""The user's own sending: typed, edited, resent and fixed prompts. Each refusal is a UserError to show."""

from engine.errors import UserError
from inspector.logs.request import Hashes, Request
from inspector.sources.sender import Sender
from inspector.tui.state import DashboardState
from inspector.view.preview import Preview
from inspector.view.prompt_fix import fix_prompt


class PromptActions:
    def __init__(self, board: DashboardState) -> None:
        self._board = board
        # The latest that we sent, with its id: it is selected before its events have come back.
        self._sent: tuple[int, Request] | None = None

    @property
    def sender(self) -> Sender:
        board = self._board
        if board.sender is None:
            raise UserError("This dashboard only listens. Send prompts to the server itself.")
        if board.locked:
            raise UserError(board.locked)
        if board.session.timeline.live.failure:
            raise UserError("The engine has stopped. Press q to quit.")
        if not board.session.ready:
            raise UserError("The model is still loading.")
        return board.sender

    def typed(self, text: str, salt: str | None) -> Request:
        sender = self.sender
        if not self._board.session.decodes:
            raise UserError("This log has ids and no text of a known tokenizer, so a typed prompt could match nothing.")
        return sender.typed(text, salt)

    def selected(self, *, to_edit: bool = False) -> Request:
        _, prompt = self.sender, self._board.prompt
        if prompt is None and self._sent and self._sent[0] == self._board.prompt_id:
            return self._sent[1]
        if prompt is None or prompt.case is None:
            raise UserError("Select a prompt first.")
        if to_edit and isinstance(prompt.case.prompt.request.prompt, Hashes):
            raise UserError("A hash trace has no text to edit.")
        return prompt.case.prompt.request

    def preview(self, request: Request) -> Preview | str:
        """Or why there is none."""
        try:
            return self.sender.preview(request)
        except UserError as error:
            return str(error)

    def send(self, request: Request) -> None:
        self._sent = (self.sender.send(request), request)
        self._watch(self._sent[0])

    def fix(self) -> str:
        """Returns what was done."""
        board, sender, _ = self._board, self.sender, self.selected()
        case = board.prompt.case if board.prompt else None
        found = case and fix_prompt(case, board.session.encoder, board.block_size)
        if not (found and case and case.earlier):
            raise UserError("This prompt has no mechanical fix. Press e to edit it, or r to resend it.")
        if board.prompt and found.shared_tokens <= (board.prompt.cached_tokens or 0):
            raise UserError("Our mechanical fix wins nothing back for this one. Press e to edit it.")
        if len(sender.preview(found.request).blocks) * board.block_size >= found.shared_tokens:
            self._watch(number := sender.send_next(found.request))
            return f"#{case.prompt.index} goes again, fixed, as #{number}."
        # No prompt has had the fixed prefix yet, so this one alone would miss again.
        first, number = sender.send_next(found.earlier), sender.send_next(found.request)
        self._watch(number)
        old, new = case.earlier.index, case.prompt.index
        return f"Fixed: #{old} goes as #{first} to fill the cache, then #{new} as #{number}."

    def cancel(self) -> None:
        board = self._board
        if board.prompt_id is None or board.prompt_id not in board.session.timeline.live.active:
            raise UserError("The selected prompt is not running.")
        self.sender.backend.cancel(board.prompt_id)

    def _watch(self, number: int) -> None:
        """Stay on the user's own prompt, where following would move on to the log's next."""
        board = self._board
        board.misses_only, board.past, board.preview = False, None, None
        board.find("")
        board.select_prompt(number)
