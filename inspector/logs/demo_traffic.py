"""What the dashboard plays when it is given no log, and what it says of that."""

from itertools import accumulate, islice

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.logs.log import Log
from inspector.logs.reader import read_logs
from inspector.logs.request import Request
from inspector.logs.samples import SAMPLE

# A run of prompts from a sample, and its caption. Hits, shared blocks, misses and an eviction all come early.
# A caption must fit in 80 columns, and be true on any pool.
_SCENES = (
    ("support_bot", 3, "Three questions to one bot. Watch the refcounts of its prefix rise and fall."),
    ("clock_first", 2, "Now a clock comes first. Each prompt is a new prefix, and nothing matches."),
    ("support_bot", 2, "The bot without its clock. Idle blocks can be hit until they are evicted."),
    ("tenants", 5, "Two tenants send the same handbook, and may not share its blocks."),
    ("support_bot", 3, "The bot again. A full pool evicts the blocks that were idle longest."),
    ("retrieval", 5, "Retrieved passages match only while they come in the same order."),
    ("agent_tools", 5, "An agent's tools come first, and each turn adds to the one before."),
    ("clock_first", 2, "The clock is back. Its blocks are never hit, yet they take up room."),
    ("support_bot", 4, "The first bot is back. Has its prefix lasted?"),
)
# By the number of the prompt that it begins with.
CAPTIONS = dict(zip(accumulate((scene[1] for scene in _SCENES), initial=0), (one[2] for one in _SCENES), strict=False))
# A pool small enough to overflow within the first few prompts.
DEMO_POOL_TOKENS = 768
# About what the prompts of a scene share. A fast device needs more, or a miss would be as quick as a hit.
DEMO_PREFIX_TOKENS = 170
# Ten tokens, in most vocabularies.
_FILLER = " Be brief, be kind, and never guess."
TOO_SHORT = "On this device, the model's context is too short for a hit to be clearly faster than a miss."
# Without a model, each prompt runs until this many more have come.
_OVERLAP = 2.5


def demo_traffic() -> Log:
    samples = {name: iter(read_logs([SAMPLE + name]).requests) for name, _, _ in _SCENES}
    requests: list[Request] = []
    for scene, (name, count, _) in enumerate(_SCENES):
        for request in islice(samples[name], count):
            # The first replies must overlap on any model, though one may answer in a few words.
            index, sampling = len(requests), {} if scene else {"ignore_eos": True}
            time = index + scene * _OVERLAP
            requests.append(replace(request, index=index, time=time, duration=_OVERLAP, sampling=sampling))
    return Log(requests, [])


def stretched(request: Request, times: int) -> Request:
    """With a prefix that is that many times as long. The filler ends the system prompt, so each scene stays true."""
    assert isinstance(request.prompt, Chat)
    system, *rest = request.prompt.messages
    filler = _FILLER * ((times - 1) * DEMO_PREFIX_TOKENS // 10)
    messages = ({**system, "content": system["content"] + filler}, *rest)
    return replace(request, prompt=replace(request.prompt, messages=messages))
