"""Users who hit on each other's text. In a shared cache, first-token time tells one what another has sent."""

from collections import Counter
from collections.abc import Sequence

from engine.text.chat import Chat
from inspector.analysis.result import Outcome
from inspector.analysis.routing import Job
from inspector.diagnosis.diagnoser import Quote
from inspector.diagnosis.document import SYSTEM_ROLES, slots, squeeze

# Characters of a user's own text that must be in the hit, so that a common greeting is not reported.
_LEAST_CHARS = 40


def exposures(outcomes: Sequence[Outcome], jobs: Sequence[Job], block_size: int, quote: Quote) -> list[tuple[int, int]]:
    """Each request that hit on more than the common system prompt of another user's, with that user's request."""
    if len({outcome.prompt.request.user for outcome in outcomes} - {None}) < 2:
        return []
    users: dict[bytes, dict[str, int]] = {}
    for job in jobs:
        if user := job.prompt.request.user:
            for key in job.chain.keys:
                users.setdefault(key, {}).setdefault(user, job.prompt.index)
    everyone = Counter(a for a, _ in {(o.diagnosis.application, o.prompt.request.user) for o in outcomes})
    found = []
    for outcome, job in zip(outcomes, jobs, strict=True):
        request = outcome.prompt.request
        if not request.user or request.salt:
            continue
        hit = job.chain.keys[: outcome.cached_tokens // block_size]
        theirs = [key for key in hit if next(iter(users[key])) != request.user]
        if not theirs:
            continue
        senders, end = users[theirs[-1]], len(theirs) * block_size
        # What every one of three or more users sends is the application's own text.
        common = len(senders) >= max(everyone[outcome.diagnosis.application], 3)
        if not common and _past_system(outcome, end, quote, len(senders) < everyone[outcome.diagnosis.application]):
            found.append((outcome.index, next(iter(senders.values()))))
    return found


def _past_system(outcome: Outcome, end: int, quote: Quote, some_lack_it: bool) -> bool:
    prompt = outcome.prompt.request.prompt
    if not isinstance(prompt, Chat):
        return some_lack_it
    shared = squeeze(quote(outcome.prompt, 0, end))
    own = (squeeze(slot.text) for slot in slots(prompt) if slot.role not in SYSTEM_ROLES)
    return any(len(text) >= _LEAST_CHARS and text[:_LEAST_CHARS] in shared for text in own)
