"""Everything that a report takes from the prompts passes through here, so that `--redact` is applied in one place."""

from itertools import islice

from msgspec import Struct, field

from inspector.analysis.finding import Finding
from inspector.analysis.history import History
from inspector.diagnosis.document import telling_line
from inspector.diagnosis.excerpt import Excerpt
from inspector.logs.errors import is_path, without_paths, without_quotes
from inspector.logs.request import Prompt, Skipped
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.wording import tenant_name, visible

_NAME_CHARS = 48
_COMPARED = 20


class Redactor(Struct, frozen=True):
    """Its text is safe for a terminal."""

    encoder: Encoder
    redact: bool = False
    _tenants: dict[str, int] = field(default_factory=dict)
    _models: dict[str, int] = field(default_factory=dict)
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

    def group(self, key: str | None) -> str | None:
        """A session, a tenant or any field of the user's may name a person, or be prompt text."""
        return (
            f"group {self._groups.setdefault(key, len(self._groups) + 1)}" if self.redact and key is not None else key
        )

    def model(self, name: str | None) -> str | None:
        """A server names a local model or adapter by its folder."""
        if self.redact and name and is_path(name):
            return f"model {self._models.setdefault(name, len(self._models) + 1)}"
        return name

    def message(self, text: str) -> str:
        """A warning or a sentence of ours, which may name a model's folder or a template's file."""
        if not self.redact:
            return text
        options = self.encoder.options
        models = [name for name in (options.model, options.tokenizer) if name and is_path(name)]
        return without_paths(text, [*models, options.chat_template])

    def reason(self, skip: Skipped) -> str:
        return self.message(without_quotes(skip.reason)) if self.redact else skip.reason

    def application(self, history: History, number: int) -> str:
        """Known by the first line of its system prompt that its requests share, and that tells it from the others."""

        def prompt_at(arrival: int) -> Prompt:
            return history[history.indexes[arrival]].prompt.request.prompt

        applications = history.applications
        compared = islice((other for other in history.application_tokens if other != number), _COMPARED)
        ends = prompt_at(applications.index(number)), prompt_at(-1 - applications[::-1].index(number))
        line = telling_line(*ends, (prompt_at(applications.index(other)) for other in compared))
        name = f"application {number + 1}"
        if self.redact or line is None:
            return name
        return f'{name}, "{visible(line[:_NAME_CHARS])}{"…" if len(line) > _NAME_CHARS else ""}"'
