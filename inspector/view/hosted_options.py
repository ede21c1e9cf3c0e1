"""What a client may ask of a hosted cache, as changes for the what-if view: its lifetime and its breakpoints."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from inspector.analysis.advisors.breakpoints import BreakpointAdvisor
from inspector.analysis.advisors.usage import UsageAdvisor
from inspector.analysis.replayer import Change, Edit, Replayer
from inspector.logs.request import Request
from inspector.predict.hosted.placement import with_short_lifetime, without_breakpoints
from inspector.predict.hosted.rules import Rules, rules_by_name
from inspector.predict.hosted.setup import HostedSetup
from inspector.runtime.wording import span

# By name, what makes each choice's change, and says what it does. That is slow, so it waits for the replay's thread.
Choices = dict[str, Callable[[], tuple[Change, str]]]


def options_of(replayer: Replayer) -> dict[str, Choices]:
    """A server of the user's own has none. The lifetimes are named for the first model that has a choice of them."""
    setup, models = replayer.setup, {report.request.model: report.request for report in replayer.history.reports}
    if isinstance(setup, HostedSetup):
        rules, options = list(map(setup.rules_of, models.values())), dict[str, Choices]()
        if lasting := next(filter(_has_two_lifetimes, rules), None):
            options["lifetime"] = _lifetimes(lasting, partial(_with_lifetime, replayer))
        if any(one.takes_breakpoints for one in rules):
            options["breakpoints"] = {
                "placed anew": partial(_placed, replayer),
                "none": partial(_unmarked, replayer, setup),
            }
        return options
    written = (rules_by_name(model) for model, request in models.items() if request.reported_written_tokens is not None)
    if setup.facts.why_unpredicted and (lasting := next(filter(_has_two_lifetimes, written), None)):
        return {"lifetime": _lifetimes(lasting, lambda long: UsageAdvisor(replayer).with_lifetime(long))}
    return {}


def _has_two_lifetimes(rules: Rules) -> bool:
    return bool(rules.long_ttl) and not rules.long_by_default


def _lifetimes(rules: Rules, change: Callable[[bool], Change]) -> Choices:
    price = f"A write for {span(rules.long_lifetime)} costs {rules.long_write_price:g} times a plain token"
    note = f"{price}, and one for {span(rules.lifetime)} {rules.write_price:g} times."
    return {
        span(rules.lifetime): lambda: (change(False), note),
        span(rules.long_lifetime): lambda: (change(True), note),
    }


def _with_lifetime(replayer: Replayer, long: bool) -> Change:
    change = BreakpointAdvisor(replayer).lengthening(replayer.history)
    return change if long else Change(edits=tuple(replace(edit, apply=_shortened) for edit in change.edits))


def _shortened(requests: list[Request]) -> Iterator[Request]:
    return map(with_short_lifetime, requests)


def _placed(replayer: Replayer) -> tuple[Change, str]:
    change, rule = BreakpointAdvisor(replayer).placing(replayer.history)
    return change, rule or "Too little is sent again for a breakpoint to pay, so none was moved."


def _unmarked(replayer: Replayer, setup: HostedSetup) -> tuple[Change, str]:
    def unmark(requests: list[Request]) -> Iterator[Request]:
        return (without_breakpoints(request, setup.rules_of(request)) for request in requests)

    # After any ticked fix that places breakpoints.
    return Change(edits=(Edit(unmark, (tuple(replayer.history),), stage=2),)), ""
