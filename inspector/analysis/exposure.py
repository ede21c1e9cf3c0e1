"""Users who hit on each other's text. In a shared cache, first-token time tells one what another has sent."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from engine.cache.keys import blocks_for
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.text.chat import Chat
from inspector.diagnosis.document import SYSTEM_ROLES, Piece, pieces, squeeze, text_fields
from inspector.diagnosis.miss_report import MissReport
from inspector.predict.keys import KeyedRequest
from inspector.prompts.tokenized import TokenizedRequest

# Characters of a user's own text that must be in the hit, so that a common greeting is not reported.
_LEAST_CHARS = 40
# Or bytes of a system prompt that at most half the users send: more than a line with the date.
_PRIVATE = 100

Quote = Callable[[TokenizedRequest, int, int], str]


def exposures(
    served: Sequence[tuple[KeyedRequest, MissReport]], block_size: int, quote: Quote
) -> list[tuple[int, int]]:
    """Each request that hit on more than the common system prompt of another user's, with that user's request."""
    reports = [report for _, report in served]
    if len({report.prompt.request.user for report in reports} - {None}) < 2:
        return []
    # Smaller blocks would only take memory, as a few tokens expose nothing.
    block_size *= blocks_for(DEFAULT_BLOCK_SIZE, block_size)
    users: dict[int, dict[str, int]] = {}
    for keyed, _ in served:
        if user := keyed.prompt.request.user:
            for key in keyed.keys(block_size):
                users.setdefault(key, {}).setdefault(user, keyed.prompt.index)
    pairs = {(report.diagnosis.application, report.request.user) for report in reports}
    everyone = Counter(application for application, _ in pairs)
    senders_of: dict[str, set[str | None]] = {}
    for report in reports:
        for piece in _system_pieces(report):
            senders_of.setdefault(piece.key, set()).add(report.prompt.request.user)
    found = []
    for keyed, report in served:
        request = report.prompt.request
        hit = keyed.keys(block_size)[: report.cached_tokens // block_size] if request.user and not request.salt else []
        theirs = [key for key in hit if next(iter(users[key])) != request.user]
        if not theirs:
            continue
        senders, all_users = users[theirs[-1]], everyone[report.diagnosis.application]
        # What every one of three or more users sends is the application's own text.
        if len(senders) >= max(all_users, 3):
            continue
        if isinstance(request.prompt, Chat):
            shared = squeeze(quote(report.prompt, 0, len(theirs) * block_size))
            private = (piece for piece in _system_pieces(report) if 2 * len(senders_of[piece.key]) <= all_users)
            exposed = (
                _has_own_text(shared, request.prompt) or sum(p.size for p in private if p.key in shared) >= _PRIVATE
            )
        else:
            exposed = len(senders) < all_users
        if exposed:
            found.append((report.index, next(iter(senders.values()))))
    return found


def _system_pieces(report: MissReport) -> Iterator[Piece]:
    return (
        p
        for text_field in text_fields(report.prompt.request.prompt)
        if text_field.role in SYSTEM_ROLES
        for p in pieces(text_field.text)
    )


def _has_own_text(shared: str, chat: Chat) -> bool:
    texts = (squeeze(text_field.text) for text_field in text_fields(chat) if text_field.role not in SYSTEM_ROLES)
    return any(len(text) >= _LEAST_CHARS and text[:_LEAST_CHARS] in shared for text in texts)
