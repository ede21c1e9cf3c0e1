"""A value at the front gives no hits; moved last, they return."""

from collections.abc import Sequence

from inspector.lessons.lab import Lab, Run
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import hit_rate
from inspector.lessons.picture import Picture, picture_of
from inspector.lessons.texts import LIBRARY, QUESTIONS

lesson = Lesson(
    "variable-first",
    "The commonest way to lose every hit",
    "Select prompt 2 with ↑, read the cause of its miss, and press R to resend it fixed. Press d for the findings: "
    "each cause, with its fix.",
)
_TIMES = ("09:41:07", "09:41:52", "09:43:18")
_USERS = ("4f821a", "7c730e", "1b094d")


def _three(lab: Lab, front: Sequence[str], back: Sequence[str]) -> list[Run]:
    parts = zip(front, QUESTIONS, back, strict=False)
    return [lab.run(lab.chat(before + LIBRARY, question + after)) for before, question, after in parts]


def _picture(lab: Lab, title: str, runs: Sequence[Run]) -> Picture:
    return picture_of(title, *(lab.chain(f"Prompt {run.id}", run) for run in runs[:2]))


def _fault(lab: Lab, text: str, title: str, runs: Sequence[Run]) -> Result:
    picture, flagged = _picture(lab, title, runs), [run.id for run in runs]
    return Result(text, {"hit_rate": hit_rate(runs)}, prompt=runs[1].id, picture=picture, flagged=flagged)


@lesson.step(
    "An application puts the time on the first line of its system prompt. The rest is the same in every request. We "
    "send three.",
    "What share of their tokens hits?",
)
def clock(lab: Lab) -> Result:
    runs = _three(lab, [f"Time: {time}\n" for time in _TIMES], [""] * 3)
    text = f"{hit_rate(runs):.0%}. The time changes the first key, and so every later key. No error tells you so."
    return _fault(lab, text, "The time comes first", runs)


@lesson.step("The time is taken out. Now a user's id stands there, and three users ask.", "Is that any better?")
def user_id(lab: Lab) -> Result:
    runs = _three(lab, [f"User: {user}\n" for user in _USERS], [""] * 3)
    text = (
        f"{hit_rate(runs):.0%}. Each user could hit only their own earlier requests, and each has a copy of the same "
        "system prompt in the cache."
    )
    return _fault(lab, text, "The user's id comes first", runs)


@lesson.step(
    "We keep both the time and the id, and move them to the end of the question.",
    "What share hits now?",
)
def moved(lab: Lab) -> Result:
    # Not the values from before, which would make the first look like those prompts in another order.
    endings = [f"\nTime: 1{time[1:]}\nUser: {user[::-1]}" for time, user in zip(_TIMES, _USERS, strict=True)]
    runs = _three(lab, [""] * 3, endings)
    text = (
        f"After the first, which fills the cache, {hit_rate(runs[1:]):.0%}. Put what is fixed first, and what varies "
        "last."
    )
    return Result(text, {"hit_rate": hit_rate(runs[1:])}, _picture(lab, "Both come last", runs), prompt=runs[1].id)
