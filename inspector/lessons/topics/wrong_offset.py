"""A block reused at another position raises no error, and changes the logits."""

from inspector.lessons.lab import Lab, Run
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import gap, outputs_table
from inspector.lessons.picture import Box, Chain, Look, Picture, gap_box
from inspector.lessons.texts import LIBRARY, QUESTIONS

lesson = Lesson(
    "wrong-offset",
    "Why a block is only valid where it was computed",
    "The cache is empty, and correct again. Press r twice to resend a prompt, for a miss and a hit. Then press e, "
    "add a word at the start, and see that no block would hit.",
)
_SHIFT = 256
# The full blocks of the system prompt.
_SHARED = 5
_ARROW = (gap_box("─"), gap_box(f"{_SHIFT} later"))
_REPLY = {"max_tokens": 5}


def _prompt(lab: Lab) -> list[int]:
    return lab.chat(LIBRARY, QUESTIONS[1])


def _parts(lab: Lab, run: Run, blocks_shift: int = 0, rest_shift: int = 0) -> list[Box]:
    """The system prompt's blocks and the rest of the prompt, each named by the positions that its KV was made for."""
    cut, boxes = _SHARED * lab.block_size, []
    for start, end, shift in ((0, cut, blocks_shift), (cut, run.num_tokens, rest_shift)):
        look, outcome = Look.COMPUTED, "computed"
        if end <= run.cached_tokens:
            look, outcome = (Look.BAD, "hit, and wrong") if shift else (Look.HIT, "hit")
        boxes.append(lab.box(f"at {start + shift}–{end + shift - 1}", run.tokens[start:end], look, outcome))
    return boxes


def _picture(lab: Lab, rows: dict[str, list[Box]]) -> Picture:
    chains = [Chain(name, "", boxes) for name, boxes in {"Empty cache": _parts(lab, lab.kept["cold"]), **rows}.items()]
    caption = "at: the positions that its KV was made for"
    return Picture("Where the model takes each token to stand", chains, caption, asks_about=len(rows))


@lesson.step(
    "First a control. We ask the library's help desk a question on an empty cache, and again with its blocks cached.",
    "Do the two replies differ?",
)
def control(lab: Lab) -> Result:
    cold = lab.kept["cold"] = lab.run(_prompt(lab), None, **_REPLY)
    warm = lab.run(_prompt(lab), None, **_REPLY)
    text = "This is what a correct cache looks like: the logits agree to within rounding."
    figures = {"logit_gap": gap(cold.logits, warm.logits), "cached_tokens": warm.cached_tokens}
    picture = _picture(lab, {"Again": _parts(lab, warm)})
    return Result(text, figures, picture, outputs_table(lab, {"empty cache": cold, "again": warm}), warm.id)


@lesson.step(
    "The model marks where a token stands by turning its attention key through an angle (RoPE). We break the "
    f"cache on purpose: the system prompt's blocks are computed as if they stood {_SHIFT} tokens "
    "later. Then the question is asked again, and hits them.",
    "Does the engine raise an error?",
)
def moved(lab: Lab) -> Result:
    cold, prefix = lab.kept["cold"], _prompt(lab)[: _SHARED * lab.block_size + 1]
    with lab.positions_shifted(_SHIFT):
        lab.run(prefix, "broken")
    wrong = lab.run(_prompt(lab), "broken", **_REPLY)
    also = ", though the text did not" if wrong.reply == cold.reply else ", and so did the text"
    text = (
        f"No, and {wrong.cached_tokens} tokens hit as usual. But the logits moved{also}. One point of logit nearly "
        "triples the odds of a token."
    )
    figures = {"logit_gap": gap(cold.logits, wrong.logits), "cached_tokens": wrong.cached_tokens}
    blocks, rest = _parts(lab, wrong, _SHIFT)
    picture = _picture(lab, {"Moved": [*_ARROW, blocks], "Not moved": [gap_box(), rest]})
    return Result(text, figures, picture, outputs_table(lab, {"correct": cold, "moved": wrong}), wrong.id)


@lesson.step(f"Now the whole prompt is computed {_SHIFT} tokens later, its question too.", "Is it wrong again?")
def all_moved(lab: Lab) -> Result:
    lab.clear()
    with lab.positions_shifted(_SHIFT):
        run = lab.run(_prompt(lab), None, **_REPLY)
    text = (
        "No: attention sees only the distances between tokens. In the step before, the blocks moved and the question "
        "did not."
    )
    table = outputs_table(lab, {"correct": lab.kept["cold"], "all moved": run})
    picture = _picture(lab, {"All moved": [*_ARROW, *_parts(lab, run, _SHIFT, _SHIFT)]})
    return Result(text, {"logit_gap": gap(lab.kept["cold"].logits, run.logits)}, picture, table, run.id)
