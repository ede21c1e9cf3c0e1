"""Everything that a report takes from the prompts passes through here, so that `--redact` is applied in one place."""

import re
from itertools import islice
from typing import Any

from msgspec import Struct, field

from inspector.analysis.finding import Finding
from inspector.analysis.result import Analysis
from inspector.diagnosis.document import telling_line
from inspector.diagnosis.excerpt import Excerpt
from inspector.logs.errors import without_quotes
from inspector.logs.request import Prompt, Skipped
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.wording import tenant_name, visible

_NAME_CHARS = 48
_COMPARED = 20


class Disclosure(Struct, frozen=True):
    """Its text is safe for a terminal."""

    encoder: Encoder
    redact: bool = False
    _tenants: dict[str, int] = field(default_factory=dict)
    _groups: dict[object, int] = field(default_factory=dict)

    def text(self, prompt: TokenizedRequest, start: int, end: int) -> str:
        return "" if self.redact else visible(self.encoder.quote(prompt, start, end))

    def evidence(self, finding: Finding) -> tuple[Excerpt, ...]:
        return () if self.redact else finding.cause.evidence

    def tenant(self, salt: str | None) -> str:
        """A salt is a secret, and may be a person's name."""
        if self.redact and salt:
            return f"tenant {self._tenants.setdefault(salt, len(self._tenants) + 1)}"
        return tenant_name(salt)

    def group(self, group_by: str, key: object) -> str | None:
        """A session, a tenant or any field of the user's may name a person, or be prompt text."""
        if key is None:
            return None
        if not self.redact or group_by in ("model", "release") or re.fullmatch(r"application \d+", str(key)):
            return str(key)
        return f"group {self._groups.setdefault(key, len(self._groups) + 1)}"

    def with_session(self, line: dict[str, Any]) -> dict[str, Any]:
        """A request's JSON, with its session named as its group would be. With `--tenant-field` it can be the salt."""
        return line | {"session": self.group("session", line["session"])} if self.redact else line

    def reason(self, skip: Skipped) -> str:
        return without_quotes(skip.reason) if self.redact else skip.reason

    def application(self, analysis: Analysis, number: int) -> str:
        """Known by the first line of its system prompt that its requests share, and that tells it from the others."""
        tally = analysis.tally

        def prompt_at(arrival: int) -> Prompt:
            return analysis.reports[tally.indexes[arrival]].prompt.request.prompt

        applications = tally.applications
        compared = islice((other for other in tally.application_tokens if other != number), _COMPARED)
        ends = prompt_at(applications.index(number)), prompt_at(-1 - applications[::-1].index(number))
        line = telling_line(*ends, (prompt_at(applications.index(other)) for other in compared))
        name = f"application {number + 1}"
        if self.redact or line is None:
            return name
        return f'{name}, "{visible(line[:_NAME_CHARS])}{"…" * (len(line) > _NAME_CHARS)}"'
