"""What a fix does to the prompts beyond its purpose, which the user must weigh. `FixEvaluator` calls it."""

from collections.abc import Sequence

from msgspec import Struct

from engine.text.chat import Chat, content_text
from inspector.diagnosis.cause import Effect
from inspector.diagnosis.document import SYSTEM_ROLES, squeeze, text_fields
from inspector.logs.request import Prompt


class SideEffects(Struct, frozen=True):
    leaves_system_prompt: bool = False
    # Prompts that differed only in an order, and are now copies of another.
    copies: int = 0

    def __add__(self, other: "SideEffects") -> "SideEffects":
        return SideEffects(self.leaves_system_prompt or other.leaves_system_prompt, self.copies + other.copies)


def side_effects(effect: Effect, before: Sequence[Prompt], after: Sequence[Prompt]) -> SideEffects:
    if effect is Effect.REORDERS:
        return SideEffects(copies=max(_distinct(before) - _distinct(after), 0))
    pairs = zip(before, after, strict=True) if effect in (Effect.MOVES, Effect.KEEPS) else ()
    return SideEffects(any(_system_text(old) != _system_text(new) for old, new in pairs if old is not new))


def _distinct(prompts: Sequence[Prompt]) -> int:
    """By their messages alone: nobody shuffles tools on purpose."""
    return len({tuple(text_field.text for text_field in text_fields(prompt)) for prompt in prompts})


def _system_text(prompt: Prompt) -> str:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return squeeze("".join(content_text(m.get("content") or "") for m in messages if m.get("role") in SYSTEM_ROLES))
