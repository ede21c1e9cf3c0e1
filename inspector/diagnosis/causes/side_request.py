"""A conversation is sent again for another purpose, such as a summary or a sub-agent, after another opening."""

from engine.text.chat import Chat
from inspector.diagnosis.alignment import Alignment
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.tools import PIN_TOOLS
from inspector.diagnosis.causes.value_names import looks_like_value
from inspector.diagnosis.changes import share_found
from inspector.diagnosis.document import squeeze
from inspector.diagnosis.edits import system_text
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.keeping import KEEP_SYSTEM
from inspector.diagnosis.messages import ParsedMessage, parse
from inspector.logs.request import Request

# Two system prompts are different ones if the shorter has less than this share in the other.
_UNRELATED = 0.25
# A message is known in a transcript by this many characters from its end, where no speaker's label is.
_SAMPLE = 40


def detect(alignment: Alignment) -> Cause | None:
    old, new = system_text(alignment.old_system), system_text(alignment.new_system)
    if not old or old == new or (new and (looks_like_value(old, new) or _are_related(old, new))):
        return None
    if new:
        where, title = alignment.new_system[0].where, "The same conversation is sent under another system prompt"
    else:
        first = next(pair.new for pair in alignment.pairs if pair.new)
        where, title, new = first.where, "The same conversation is sent without its system prompt", first.text
    advice = "Keep the conversation's system prompt and tools, and give the new role or task in a last message."
    fixes = (KEEP_SYSTEM,) if alignment.old_chat.tools == alignment.new_chat.tools else (KEEP_SYSTEM, PIN_TOOLS)
    return Cause("diverged", where, title, advice, excerpts(old, new), fixes, mechanism="side request")


def _are_related(old: str, new: str) -> bool:
    return share_found(*sorted((old, new), key=len)) >= _UNRELATED


def transcript(old: Request, new: Request) -> Cause | None:
    """Most of the earlier request's messages, answers too, are inside one message of the later."""
    if not (isinstance(old.prompt, Chat) and isinstance(new.prompt, Chat) and len(old.prompt.messages) > 2):
        return None
    said = [m for m in parse(old.prompt) if not m.is_system and m.text]
    if sum(len(message.text) >= _SAMPLE for message in said) < 2:
        return None
    longest = max(parse(new.prompt), key=lambda message: len(message.text))
    pasted = _within(longest, said) if any(message.role == "assistant" for message in said) else []
    if 2 * len(pasted) < len(said) or len({message.role for message in pasted}) < 2:
        return None
    title = "The conversation is pasted into one message, as a transcript"
    advice = "Send the conversation as it was, with its system prompt and tools, and ask in a last message."
    evidence = excerpts(pasted[0].text[: 2 * _SAMPLE], longest.text[: 2 * _SAMPLE + 20])
    # A judge is meant to read it from outside.
    return Cause("diverged", longest.where, title, advice, evidence, mechanism="transcript", is_advisory=True)


def _within(whole: ParsedMessage, messages: list[ParsedMessage]) -> list[ParsedMessage]:
    # A transcript may be JSON, in which a line break is spelled out.
    text = squeeze(whole.text.replace("\\n", ""))
    return [message for message in messages if squeeze(message.text[-_SAMPLE:]) in text]
