"""A hybrid model can resume only where a Mamba state was saved. The requests are replayed on vLLM's hybrid cache."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from engine import events as ev
from engine.cache.groups import FULL, MAMBA, Groups
from engine.cache.keys import KeyChain, root_key
from engine.cache.spec import CacheSpec
from engine.sequence import Sequence
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Chain, Picture, chain_of, picture_of
from inspector.predict.blocks.server import SimulatedServer
from inspector.runtime.wording import count

lesson = Lesson(
    "hybrid",
    "When a hybrid model first hits, and why",
    "In another terminal, run `prefix-inspect analyze sample:support_bot`. Then add `--kv-groups mamba,full "
    "--block-size 16`, for a hybrid model, and compare the hit rates.",
    # So that every token fits in the picture. A real hybrid model's blocks have hundreds.
    block_size=4,
    ends_on_picture=True,
    replays="vLLM's hybrid cache",
)
_SYSTEM = "You are a library's help desk."
_QUESTIONS = (" When do you open today?", " How many books may I borrow?", " Where is the reading room?")
_HYBRID = (MAMBA, FULL)
# Blocks enough that nothing is evicted.
_ROOM = 100


class _Use(NamedTuple):
    sequence: Sequence
    # The blocks at whose ends it saved a Mamba state.
    saved: list[int]


def _replay(lab: Lab, groups: Groups, uses: int) -> Iterator[_Use]:
    events: list[ev.Event] = []
    spec = CacheSpec(lab.block_size, _ROOM, groups=groups)
    server = SimulatedServer[Sequence](spec, on_admit=lambda _: None, emit=events.append)
    for number, question in enumerate(_QUESTIONS[:uses]):
        ids = lab.text(_SYSTEM + question)
        sequence = Sequence(number, KeyChain(root_key(lesson.name), lab.block_size, ids), len(ids))
        server.begin(sequence)
        server.end(sequence, len(ids))
        stored = (block for event in events if isinstance(event, ev.BlocksStored) for block in event.blocks)
        yield _Use(sequence, [block.position for block in stored if groups[block.group] == MAMBA])
        events.clear()


def _chain(lab: Lab, use: _Use) -> Chain:
    keys, hit, name = use.sequence.chain, use.sequence.cached_tokens, f"Request {use.sequence.id + 1}"
    chain = chain_of(name, lab.tokenizer, lab.block_size, keys.token_ids, keys.keys, hit)
    states = dict.fromkeys(use.saved, "◆ saved") | {hit // lab.block_size - 1: "◆ reused"}
    return replace(chain, boxes=[replace(box, state=states.get(at, "")) for at, box in enumerate(chain.boxes)])


def _picture(lab: Lab, uses: list[_Use]) -> Picture:
    chains = (_chain(lab, use) for use in uses[-2:])
    return picture_of("KV and Mamba states", *chains, caption="◆ the Mamba state at the end of that block")


def _table(lab: Lab, uses: list[_Use]) -> list[list[str]]:
    rows = {"attention only": list(_replay(lab, (FULL,), len(uses))), "hybrid": uses}
    heading = ["tokens hit", *(f"request {use.sequence.id + 1}" for use in uses)]
    return [
        heading,
        *([name, *(str(use.sequence.cached_tokens) for use in replayed)] for name, replayed in rows.items()),
    ]


@lesson.step(
    "This is a replay of vLLM's hybrid cache: the loaded model is not used. A hybrid model, such as Qwen3.5, has "
    "Mamba layers beside its attention layers. Those keep no KV, but one large state, which each token overwrites. A "
    "request can skip a prefix only if the state at its end was saved.",
    "A prompt of three full blocks comes. After which of them does vLLM save the state?",
)
def first_use(lab: Lab) -> Result:
    uses = list(_replay(lab, _HYBRID, 1))
    saved, blocks = uses[-1].saved, len(uses[-1].sequence.chain.keys)
    text = (
        f"After {len(saved)} of the {blocks}: the last, block {saved[-1]}, where the next turn of a conversation "
        "would go on. A state for every block would take too much memory. Attention's KV is cached for all."
    )
    return Result(text, {"states": len(saved), "at_end": saved == [blocks - 1]}, picture=_picture(lab, uses))


@lesson.step(
    "A second request has the same system prompt, which fills two blocks of 4 tokens, and another question. The keys "
    "of those blocks are found, and attention's KV for them is in the cache.",
    "How many of its tokens hit?",
)
def second_use(lab: Lab) -> Result:
    uses = list(_replay(lab, _HYBRID, 2))
    hit, saved = uses[-1].sequence.cached_tokens, uses[-1].saved
    text = (
        f"{count(hit, 'token')}. No state was saved where the shared prefix ends, so all of it is computed again. But "
        f"vLLM has now seen where the prompts part, and saves a state there, after block {saved[0]}."
    )
    return Result(text, {"hit": hit, "saved_after": saved[0]}, _picture(lab, uses), _table(lab, uses))


@lesson.step("A third request has that system prompt too, and a third question.", "How many of its tokens hit?")
def third_use(lab: Lab) -> Result:
    uses = list(_replay(lab, _HYBRID, 3))
    hit = uses[-1].sequence.cached_tokens
    text = (
        f"{count(hit, 'token')}: both the KV and the state are there now. The first use stores the KV, the second "
        "saves the state, and the third hits. A benchmark that sends a prefix only twice shows no gain."
    )
    return Result(text, {"hit": hit}, _picture(lab, uses), _table(lab, uses))
