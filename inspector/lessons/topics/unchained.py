"""Keys without the parent let two prefixes land on one block."""

from msgspec.structs import replace

from inspector.lessons.lab import Lab, Run
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import gap, outputs_table
from inspector.lessons.picture import Chain, Look, picture_of
from inspector.runtime.wording import count

lesson = Lesson(
    "unchained",
    "Why a key includes its parent's",
    "The cache is empty, and its keys are chained again. Select prompt 1 with ↑ and resend it with r, then prompt 3. "
    "Press t to see that they share nothing.",
)
# Each opening is one block, and the rest is two blocks and one token.
_OPENING = "Review: the film that we saw last night was really, truly {} in all"
_REST = (
    " ways. Later on I told my friends what I thought of it, how it made me feel, and whether they should go. I said "
    "that the film was simply"
)


def _good_review(lab: Lab) -> tuple[Run, int, list[Chain]]:
    """Also returns how many blocks of the bad review it uses, and both reviews for the picture."""
    bad, good = (lab.text(_OPENING.format(word), 1) for word in ("terrible", "wonderful"))
    first = lab.run(bad + lab.text(_REST), max_tokens=2)
    lab.run(good + lab.text(" ways."))
    second = lab.run(good + lab.text(_REST), max_tokens=2)
    chain, taken = lab.chain("Good review", second), [at for at, b in enumerate(second.blocks) if b in first.blocks]
    boxes = [
        replace(box, look=Look.BAD, outcome="wrong hit") if at in taken else box for at, box in enumerate(chain.boxes)
    ]
    return second, len(taken), [lab.chain("Bad review", first), replace(chain, boxes=boxes)]


@lesson.step(
    'One review calls a film terrible, and another calls it wonderful. Both go on in the very same words, up to "I '
    'said that the film was simply". We send the bad one, the opening of the good one, and then all of the good one.',
    "Does the good review hit the words that it shares with the bad one?",
)
def chained(lab: Lab) -> Result:
    run, shared, chains = _good_review(lab)
    lab.kept["correct"] = run
    text = (
        f"It shares {shared} blocks with the bad one, and hits only its own opening. The same words after another "
        f'opening have another key. The model goes on: "{run.reply.strip()}"'
    )
    return Result(text, {"shared_blocks": shared}, prompt=run.id, picture=picture_of("Chained keys", *chains))


@lesson.step(
    "To let the same words hit wherever they stand, we break the cache on purpose: a key is now a hash of its own "
    "tokens alone. We send the same three prompts.",
    "The hit rate goes up. How does the model go on from the good review?",
)
def unchained(lab: Lab) -> Result:
    lab.clear()
    with lab.keys_unchained():
        run, shared, chains = _good_review(lab)
    correct = lab.kept["correct"]
    same = run.reply == correct.reply
    text = (
        f"It took {count(shared, 'block')} from the bad review. The words match, but their KV was computed after the "
        "other opening. We chose this prompt to show it: often only the logits move, and nobody notices."
    )
    figures = {"shared_blocks": shared, "logit_gap": gap(run.logits, correct.logits), "same_reply": same}
    unlinked = (replace(chain, root="") for chain in chains)
    picture = picture_of("Unchained keys", *unlinked, caption="broken on purpose: key = hash(the block's tokens)")
    return Result(text, figures, picture, outputs_table(lab, {"chained": correct, "unchained": run}), run.id)
