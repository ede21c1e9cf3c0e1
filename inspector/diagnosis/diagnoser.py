"""Follows a stream of prompts, and says of each what it repeats and why that was not its prefix."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.compare import compare
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.nearest import PrefixTree, shared_tokens
from inspector.diagnosis.relatives import Applications, Fingerprints, Relatives
from inspector.diagnosis.windows import repeated_tokens
from inspector.logs.request import Hashes, Reply
from inspector.prompts.tokenized import TokenizedRequest

# The tokens quoted before the place where two prompts part.
_CONTEXT = 8
# Tokens count as repeated in runs this long, and a request is diagnosed from this many on.
LEAST_RUN_TOKENS = 16
LEAST_REPEATED = 32
# The end of a prompt may tokenize otherwise once text follows it.
_SLACK = 2

Quote = Callable[[TokenizedRequest, int, int], str]


class Diagnosis(Struct, frozen=True):
    application: int
    # The longest prefix that any earlier request had, whatever its tenant, and the latest such request.
    shared_tokens: int
    nearest: int | None
    # The first request of its conversation.
    conversation: int
    # The earlier request whose text it repeats after that prefix.
    relative: int | None = None
    # Each cause with its share of the repeated tokens, the first in the prompt first.
    causes: tuple[tuple[Cause, int], ...] = ()
    # Where history was rewritten: the tokens that the relative had after they part, and this prompt has not.
    removed_tokens: int = 0

    @property
    def changed_tokens(self) -> int:
        return sum(tokens for _, tokens in self.causes)


class Diagnoser:
    def __init__(self, quote: Quote, memo_chars: int = 48_000_000) -> None:
        self._fingerprints = Fingerprints(memo_chars)
        self._quote = quote
        self._tree = PrefixTree()
        self._relatives = Relatives()
        self._applications = Applications()
        self._seen: dict[int, tuple[TokenizedRequest, Diagnosis]] = {}

    def observe(self, prompt: TokenizedRequest) -> Diagnosis:
        request = prompt.request
        model = (prompt.model, request.adapter, prompt.tokens_per_id)
        ids, nearest = self._tree.add(model, prompt.index, prompt.ids + prompt.output_ids)
        shared = min(ids * prompt.tokens_per_id, prompt.num_tokens)
        diagnosis = Diagnosis(0, shared, nearest, prompt.index)
        earlier = None if nearest is None else self._seen[nearest]
        continues = earlier is not None and ids > 0 and ids >= len(earlier[0].ids) - _SLACK // prompt.tokens_per_id
        known = earlier[1] if earlier and continues else None
        if not isinstance(request.prompt, Hashes):
            text, partition = self._fingerprints.of(request), (model, request.salt)
            if earlier and continues:
                # It goes on from that request, so at most the reply between them can have changed.
                has_reply = isinstance(request.prompt, Chat) and isinstance(earlier[0].request.output, Reply)
                relative = earlier[0] if has_reply else None
            else:
                relative = self._closest(text, self._relatives.candidates(partition, text))
                if relative and earlier and shared >= shared_tokens(relative.ids, prompt.ids) + LEAST_REPEATED:
                    # What parts it from that one is not what ended its match: another request took it further.
                    relative = earlier[0] if earlier[0].request.salt == request.salt else relative
            if relative and prompt.num_tokens - shared >= LEAST_REPEATED:
                diagnosis = self._against(relative, prompt, diagnosis)
            self._relatives.add(partition, prompt.index, text)
        related = None
        if diagnosis.relative is not None and diagnosis.causes[0][0].kind != "diverged":
            related = self._seen[diagnosis.relative][1]
        kin = known or related
        application = self._applications.assign(request, kin.application if kin else None)
        conversation = known.conversation if known else prompt.index
        found = (diagnosis.relative, diagnosis.causes, diagnosis.removed_tokens)
        diagnosis = Diagnosis(application, shared, nearest, conversation, *found)
        self._seen[prompt.index] = (prompt, diagnosis)
        return diagnosis

    def prompt(self, index: int) -> TokenizedRequest:
        return self._seen[index][0]

    def forget(self, before: int) -> None:
        """For a stream without end, whose indexes rise: later prompts are compared with none before this one."""
        for index in (self._tree, self._relatives, self._applications):
            index.forget(before)
        self._seen = {index: seen for index, seen in self._seen.items() if index >= before}

    def _closest(self, text: dict[str, int], candidates: list[int]) -> TokenizedRequest | None:
        def overlap(candidate: TokenizedRequest) -> int:
            return sum(length for key, length in self._fingerprints.of(candidate.request).items() if key in text)

        return max((self._seen[index][0] for index in candidates), key=overlap, default=None)

    def _against(self, relative: TokenizedRequest, prompt: TokenizedRequest, diagnosis: Diagnosis) -> Diagnosis:
        theirs, ours = relative.ids + relative.output_ids, prompt.ids
        parting = shared_tokens(theirs, ours)
        repeated = repeated_tokens(ours[diagnosis.shared_tokens :], theirs[parting:], LEAST_RUN_TOKENS)
        if repeated < LEAST_REPEATED:
            return diagnosis
        window = (max(parting - _CONTEXT, 0), parting + 2 * _CONTEXT)
        rendered = excerpts(self._quote(replace(relative, parts=(theirs,)), *window), self._quote(prompt, *window))
        weighted = compare(relative.request, prompt.request, rendered, lambda: self._quote(prompt, 0, parting))
        if not weighted:
            return diagnosis
        total = sum(weight for _, weight in weighted)
        shares = [repeated * weight // total for _, weight in weighted]
        shares[0] += repeated - sum(shares)
        rewritten = any(cause.kind == "history_rewritten" for cause, _ in weighted)
        kept = repeated_tokens(theirs[parting:], ours[parting:], LEAST_RUN_TOKENS) if rewritten else len(theirs)
        return replace(
            diagnosis,
            relative=relative.index,
            causes=tuple((cause, share) for (cause, _), share in zip(weighted, shares, strict=True)),
            removed_tokens=max(len(theirs) - parting - kept, 0),
        )
