"""The requests that a provider answers with an error because of their breakpoints."""

from itertools import pairwise

from inspector.diagnosis import ledger
from inspector.diagnosis.cause import Cause
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.rules import Writes

REFUSED = "a refused request"


def refusal(call: HostedCall) -> Cause | None:
    """None if it is valid, or if its usage shows that it was served, as after a gateway has mended it."""
    if call.rules.writes is not Writes.AT_MARKS or call.prompt.request.reported_prompt_tokens:
        return None
    if len(call.breakpoints) > (most := call.rules.most_marks):
        title = f"The provider refuses a request with more than {most} cache breakpoints"
        advice = f"Keep at most {most}. In a conversation, take the marks off the older turns."
    elif any(is_long and not was_long for was_long, is_long in pairwise(call.breakpoints.values())):
        title = "The provider refuses a cache breakpoint with the longer lifetime after one with the shorter"
        advice = "Put the breakpoints with the longer lifetime first, or give all the same."
    else:
        return None
    return Cause("breakpoint", REFUSED, title, advice, reason=ledger.NO_BREAKPOINT)
