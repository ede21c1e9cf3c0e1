"""What the `b` key does: it rewinds from a miss or a block to the moment that caused it."""

from engine import events as ev
from engine.errors import UserError
from inspector.diagnosis import ledger
from inspector.runtime.wording import evictor
from inspector.tui.state.dashboard import DashboardState
from inspector.view.attribution import keys_of
from inspector.view.prompts import PromptView

_TOO_OLD = "That happened before the history that is kept."


def rewind_to_cause(state: DashboardState) -> str:
    """Returns what is now on show. Raises UserError where there is nothing to rewind to."""
    group, prompt = state.selection.group, state.prompt
    if finding := {"findings": state.selection.finding, "overview": group and group.finding}.get(state.mode):
        began = finding.onset.request.index if finding.onset else next(iter(finding.losses))
        return state.go_to_request(began, travels=True)
    if state.selection.block is not None:
        happened = _to_eviction_of_block(state, state.selection.block)
    elif prompt is None:
        raise UserError("Select a prompt or a block first.")
    elif state.source.blocks:
        happened = _to_eviction_of_prefix(state, prompt)
    else:
        happened = _to_loss_of_slot(state, prompt)
    return f"Here {happened}. Press f for live."


def _to_eviction_of_block(state: DashboardState, block: int) -> str:
    """The eviction that ends its present contents if that is on record, or else the one that came before them."""
    eviction = state.time.later_eviction(block) or state.view.pool.blocks[block].replaced
    if eviction is None:
        raise UserError("This block has not been evicted.")
    if (event := _go_to_eviction(state, eviction.number)) is None:
        return "the cache is cleared"
    state.selection.block = block
    return f"{evictor(state.view.evictor(event))} evicts b{block}"


def _to_eviction_of_prefix(state: DashboardState, prompt: PromptView) -> str:
    """The eviction that cost this prompt the most tokens."""
    if not (prompt.report and prompt.report.evictions):
        raise UserError("This prompt missed nothing that was evicted.")
    eviction, _ = max(prompt.report.evictions, key=lambda pair: pair[1])
    if (event := _go_to_eviction(state, eviction.event)) is None:
        return "the cache is cleared"
    state.selection.block = block = _first_needed(state, event, prompt)
    return f"{evictor(state.view.evictor(event))} evicts b{block}, which #{prompt.id} needed later"


def _to_loss_of_slot(state: DashboardState, prompt: PromptView) -> str:
    """llama-server has no eviction events, so this goes to the request that took the slot or the RAM."""
    report = prompt.report
    if not (report and (report.evictions or report.ledger[ledger.OVERWRITTEN])):
        raise UserError("This prompt missed nothing that was overwritten.")
    if report.evicted_by is None:
        raise UserError("It is not known which request overwrote its tokens.")
    timeline = state.timeline
    if (taker := timeline.live.prompts.get(report.evicted_by)) is None or timeline.after_request(taker.queued) is None:
        raise UserError(_TOO_OLD)
    state.go_to_request(taker.id, travels=True)
    fate = "overwritten" if report.evictions[0][0].overwritten else "pushed out of RAM"
    return f"#{taker.id} has {fate} what #{prompt.id} needed later"


def _go_to_eviction(state: DashboardState, number: int) -> ev.BlocksEvicted | None:
    """Shows the moment after the event with this number. Returns that event, or None if it was a clear."""
    timeline = state.timeline
    if number < timeline.start:
        raise UserError(_TOO_OLD)
    state.mode = "cache"
    state.narrow(None)
    state.time.go_to(number + 1)
    event = timeline.entry(number).event
    return event if isinstance(event, ev.BlocksEvicted) else None


def _first_needed(state: DashboardState, event: ev.BlocksEvicted, prompt: PromptView) -> int | None:
    """Of the blocks that the event has just evicted, the one that comes first in the prompt."""
    view = state.view
    needed = set(keys_of(prompt.queued, view.info)) if view.info else set()
    gone = (old.content for at in event.blocks if (old := view.pool.blocks[at].replaced))
    first = min(gone, key=lambda content: (content.key not in needed, content.position), default=None)
    return None if first is None else first.block
