"""A client opens its system prompt with a header that differs in every request, and the server keeps it."""

import re

from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.document import SYSTEM_ROLES, TextField, rewrite_fields
from inspector.diagnosis.excerpt import excerpts
from inspector.logs.formats.openai_chat import BILLING_HEADER
from inspector.logs.request import Prompt

_HEADER = re.compile(rf"{BILLING_HEADER}:(?: *[\w.-]+=[^;\s]*;?)*\s*")


def detect(old: str, new: str, where: str) -> Cause | None:
    headers = [found[0] for text in (old, new) if (found := _HEADER.search(text))]
    if len(set(headers)) < 2:
        return None
    title = "A billing header with a new hash opens every system prompt"
    advice = "This server keeps the header. Turn it off in the client, or strip it at a gateway."
    evidence, mechanism = excerpts(*headers), "billing header"
    return Cause("volatile_value", where, title, advice, evidence, (_STRIP,), mechanism=mechanism, value_name="header")


def _strip(traffic: Traffic) -> list[Prompt]:
    def stripped(field: TextField) -> str:
        return _HEADER.sub("", field.text) if field.role in SYSTEM_ROLES else field.text

    return rewrite_fields(traffic.requests, stripped)


_STRIP = Fix(_strip, Stage.NORMALISE, Effect.NONE)
