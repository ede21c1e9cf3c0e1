"""A hosted cache writes only at breakpoints, and charges for it. The requests are replayed by the provider's rules."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from engine.events import HostedCaches
from engine.text.chat import Chat
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Box, Chain, Look, Picture
from inspector.lessons.texts import BEES, BREAD, COMETS, LIBRARY, QUESTIONS, TIDES
from inspector.logs.request import Breakpoint, HostedFields, Provider, Request
from inspector.predict.hosted.call import HostedCall, call_of
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.protocol import Admitted
from inspector.predict.replay import replay
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.prices import Counts, Pricing
from inspector.runtime.wording import dollars, span

lesson = Lesson(
    "breakpoints",
    "What a hosted cache charges",
    "In another terminal, run `prefix-inspect analyze sample:misplaced_mark`. It finds a misplaced breakpoint in a "
    "log, and says what moving it would save.",
    ends_on_picture=True,
    replays="Anthropic's caching rules",
)
_MODEL = "claude-sonnet-4-5"
_SETUP = HostedSetup(HostedCaches((Provider.ANTHROPIC,), is_asked=True))
_RULES = _SETUP.book.of(Provider.ANTHROPIC, _MODEL)
# Longer than the least that this model caches.
_HANDBOOK = " ".join([LIBRARY, TIDES, BREAD, BEES, COMETS] * 6)
_OFTEN, _SELDOM = _RULES.lifetime / 5, _RULES.lifetime * 2
_SYSTEM, _QUESTION = 0, -1
_EXCERPT_WORDS = 24
_CAPTION = f"list prices of {_MODEL}; sizes are counted with our tokenizer"
_ROWS = ("text", "billed")


class _Bill(Struct, frozen=True):
    calls: Sequence[HostedCall]
    counts: Sequence[Counts]
    costs: Sequence[float]

    @property
    def total(self) -> float:
        return sum(self.costs)


def _bill(seconds_apart: float, *breakpoints: Breakpoint) -> _Bill:
    """Of one request for each question."""
    encoder, calls = _SETUP.encoder(Encoder(TextOptions())), []
    for number, question in enumerate(QUESTIONS):
        chat = Chat(({"role": "system", "content": _HANDBOOK}, {"role": "user", "content": question}))
        request = Request(
            chat, index=number, model=_MODEL, time=number * seconds_apart, hosted=HostedFields(breakpoints)
        )
        calls.append(call_of(encoder.encode(request), _RULES))
    pricing = Pricing(None, _SETUP.price_factors, is_hosted=True)
    admitted = [outcome for outcome in replay(calls, _SETUP) if isinstance(outcome, Admitted)]
    costs = [pricing.cost(one.keyed.prompt.request, one.counts) for one in admitted]
    return _Bill(calls, [one.counts for one in admitted], costs)


def _table(bills: dict[str, _Bill]) -> list[list[str]]:
    """The first bill is the one without a breakpoint."""
    plain = next(iter(bills.values())).total
    rows = [
        [
            name,
            f"{sum(counts.written for counts in bill.counts):,}",
            f"{sum(counts.read for counts in bill.counts):,}",
            f"{dollars(bill.total)} ({bill.total / plain:.0%})",
        ]
        for name, bill in bills.items()
    ]
    return [["breakpoint", "tokens written", "tokens read", f"input cost of all {len(QUESTIONS)}"], *rows]


def _chain(bill: _Bill, number: int) -> Chain:
    call, counts, boxes = bill.calls[number], bill.counts[number], []
    sizes = [len(part) for part in call.prompt.parts]
    for at, (name, size, end) in enumerate(zip(("system prompt", "question"), sizes, accumulate(sizes), strict=True)):
        if end <= counts.read:
            look, outcome = Look.HIT, f"read, at {_RULES.read_price:g}× the price"
        elif end <= counts.read + counts.written:
            factor = _RULES.long_write_price if counts.written_long else _RULES.write_price
            look, outcome = Look.COMPUTED, f"written, at {factor:g}× the price"
        else:
            look, outcome = Look.UNCACHED, "at the plain price"
        words = [f" {word}" for word in call.blocks[at].text.split()]
        if len(words) > _EXCERPT_WORDS:
            words = [*words[:_EXCERPT_WORDS], "⋯"]
        boxes.append(Box(f"{name}, {size:,} tokens", words, look, outcome, has_breakpoint=at in call.breakpoints))
    when = f", {span(call.prompt.request.time or 0)} later" if number else ""
    return Chain(f"Request {number + 1}{when}", dollars(bill.costs[number]), boxes)


def _picture(bill: _Bill) -> Picture:
    return Picture("The first two requests", [_chain(bill, 0), _chain(bill, 1)], _CAPTION, _ROWS)


@lesson.step(
    "This is a replay of Anthropic's rules: the loaded model is not used, and no API is called. That API caches a "
    f"prompt only up to a breakpoint that you set (cache_control). Writing costs {_RULES.write_price:g}× the input "
    f"price, and reading {_RULES.read_price:g}×. We send {len(QUESTIONS)} questions under one long system prompt, "
    "each with a breakpoint after the question.",
    "Is the bill lower than with no breakpoint?",
)
def on_the_question(lab: Lab) -> Result:
    plain, late = _bill(_OFTEN), _bill(_OFTEN, Breakpoint(_QUESTION))
    text = (
        f"It is {late.total / plain.total - 1:.0%} higher. Each request pays to write a prefix that ends in its own "
        "question, and no other request has that prefix."
    )
    figures = {"share": late.total / plain.total, "read": sum(counts.read for counts in late.counts)}
    return Result(text, figures, _picture(late), _table({"none": plain, "after the question": late}))


@lesson.step(
    "We move the breakpoint to the end of the system prompt, the last text that all the requests share. They come "
    f"{span(_OFTEN)} apart, as before.",
    "How many requests does it take for the write to pay for itself?",
)
def on_the_system_prompt(lab: Lab) -> Result:
    plain, early = _bill(_OFTEN), _bill(_OFTEN, Breakpoint(_SYSTEM))
    sums = zip(accumulate(early.costs), accumulate(plain.costs), strict=True)
    pays_at = next(number for number, (marked, unmarked) in enumerate(sums, 1) if marked < unmarked)
    text = (
        f"{pays_at} requests. The first writes, and each later one reads. Put a breakpoint where prompts stop being "
        "the same."
    )
    figures = {"share": early.total / plain.total, "pays_at": pays_at}
    return Result(text, figures, _picture(early), _table({"none": plain, "after the system prompt": early}))


@lesson.step(
    f"What is written expires after {span(_RULES.lifetime)} without a read. A breakpoint can ask for "
    f"{span(_RULES.long_lifetime)}, and its write then costs {_RULES.long_write_price:g}×. Now the requests come "
    f"{span(_SELDOM)} apart.",
    "Which is cheapest: no breakpoint, the short lifetime, or the long one?",
)
def lifetime(lab: Lab) -> Result:
    plain, short = _bill(_SELDOM), _bill(_SELDOM, Breakpoint(_SYSTEM))
    long = _bill(_SELDOM, Breakpoint(_SYSTEM, ttl=_RULES.long_ttl))
    bills = {"none": plain, f"lifetime {span(_RULES.lifetime)}": short, f"lifetime {span(_RULES.long_lifetime)}": long}
    cheapest = min(bills, key=lambda name: bills[name].total)
    text = f'The cheapest is "{cheapest}". A breakpoint that expires before the next request is worse than none.'
    figures = {"short_share": short.total / plain.total, "long_share": long.total / plain.total}
    chains = [replace(_chain(bill, 1), name=f"With {name}") for name, bill in bills.items() if bill is not plain]
    picture = Picture(f"The second request, {span(_SELDOM)} later", chains, _CAPTION, _ROWS, asks_about=2)
    return Result(text, figures, picture, _table(bills))
