"""The attributor's work on text: which earlier request a prompt repeats, and why that was not its prefix."""

from collections import OrderedDict
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.causes import token_ids
from inspector.diagnosis.compare import compare
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.relatives import Applications, Fingerprints, Relatives
from inspector.diagnosis.windows import repeated_tokens
from inspector.logs.request import Hashes, Reply, has_text
from inspector.prompts.prefix_index import PrefixIndex, shared_ids
from inspector.prompts.tokenized import TokenizedRequest

# The tokens quoted before the place where two prompts part.
_CONTEXT = 8
# A request is diagnosed if it repeats this many tokens: two blocks of the usual size.
LEAST_REPEATED = 32
# Forgetting walks all that is known, so it waits until there is this much too much.
_SLACK = 1.25

Quote = Callable[[TokenizedRequest, int, int], str]


class Diagnosis(Struct, frozen=True):
    application: int
    # The longest prefix that any earlier request had, whatever its tenant, and the latest such request.
    shared_tokens: int
    nearest: TokenizedRequest | None
    # The earlier request whose text it repeats after that prefix.
    relative: TokenizedRequest | None = None
    # Each change from that one, with its share of the repeated tokens, in the order of the prompt.
    losses: tuple[Loss, ...] = ()
    # Where history was rewritten: the tokens that the relative had after they part, and this prompt has not.
    removed_tokens: int = 0

    @property
    def changed_tokens(self) -> int:
        return sum(tokens for _, tokens in self.losses) if self.losses else 0

    @property
    def earlier(self) -> TokenizedRequest | None:
        """The request to show it against."""
        return self.relative or self.nearest


NOT_COMPARED = Diagnosis(0, 0, None)


class _Seen(Struct, frozen=True):
    prompt: TokenizedRequest
    application: int


class Diagnoser:
    def __init__(self, quote: Quote, most_requests: int, most_ids: int, memo_chars: int) -> None:
        self.has_forgotten = False
        self._quote = quote
        self._most_requests, self._most_ids = most_requests, most_ids
        self._fingerprints = Fingerprints(memo_chars)
        self._prefixes = PrefixIndex()
        self._relatives = Relatives()
        self._applications = Applications()
        # Requests are numbered here as they come, since a log's own order may be another.
        self._seen: OrderedDict[int, _Seen] = OrderedDict()
        self._number_of: dict[int, int] = {}
        self._num_seen = self._num_ids = 0

    def observe(self, prompt: TokenizedRequest) -> Diagnosis:
        """Its own reply is not looked at: a live source does not have that yet."""
        request, ids, number = prompt.request, prompt.ids, self._num_seen
        matched, found = self._prefixes.add(prompt.id_space, number, ids)
        nearest = None if found is None else self._seen[found]
        shared = prompt.tokens_in(matched)
        continued = nearest if nearest and nearest.prompt.is_continued_by(matched) else None
        losses: tuple[Loss, ...] = ()
        relative, removed = None, 0
        if not isinstance(request.prompt, Hashes):
            marks, partition = self._fingerprints.of(request.prompt), (prompt.id_space, request.salt)
            if continued:
                # It goes on from that request, so at most the reply between them can have changed.
                has_reply = isinstance(request.prompt, Chat) and isinstance(continued.prompt.request.output, Reply)
                relative = continued if has_reply else None
            else:
                relative = self._closest(marks, self._relatives.candidates(partition, marks))
                if relative and nearest and shared >= shared_ids(relative.prompt.ids, ids) + LEAST_REPEATED:
                    # What parts it from that one is not what ended its match: another request took it further.
                    relative = nearest if nearest.prompt.request.salt == request.salt else relative
            # A prompt that was sent again with its fix differs from the earlier ones on purpose.
            if relative and prompt.num_tokens - shared >= LEAST_REPEATED and request.fix_of is None:
                losses, removed = self._against(relative.prompt, prompt, shared)
            self._relatives.add(partition, number, marks)
        kin = continued or (relative if losses and losses[0].cause.kind != "diverged" else None)
        application = self._applications.assign(request.prompt, number, kin.application if kin else None)
        self._remember(prompt, len(ids), application)
        earlier = relative.prompt if relative and losses else None
        return Diagnosis(application, shared, nearest.prompt if nearest else None, earlier, losses, removed)

    def add_reply(self, prompt: TokenizedRequest) -> None:
        request = prompt.request
        if request.output is not None and (number := self._number_of.get(request.index)) is not None:
            self._seen[number] = replace(self._seen[number], prompt=prompt)
            self._prefixes.add(prompt.id_space, number, prompt.ids + prompt.output_ids)
            marks = self._fingerprints.of_reply(request.prompt, request.output)
            self._relatives.add((prompt.id_space, request.salt), number, marks)

    def _remember(self, prompt: TokenizedRequest, num_ids: int, application: int) -> None:
        seen, request = self._seen, prompt.request
        if request.output is not None:
            prompt = replace(prompt, request=replace(request, output=None), output_ids=prompt.output_ids[:0])
        seen[self._num_seen], self._number_of[request.index] = _Seen(prompt, application), self._num_seen
        self._num_seen += 1
        self._num_ids += num_ids
        if len(seen) > _SLACK * self._most_requests or self._num_ids > _SLACK * self._most_ids:
            while len(seen) > 1 and (len(seen) > self._most_requests or self._num_ids > self._most_ids):
                oldest = seen.popitem(last=False)[1].prompt
                self._number_of.pop(oldest.index, None)
                self._num_ids -= len(oldest.ids)
            for index in (self._prefixes, self._relatives, self._applications):
                index.forget(next(iter(seen)))
            self.has_forgotten = True

    def _closest(self, marks: dict[str, int], candidates: list[int]) -> _Seen | None:
        def overlap(candidate: _Seen) -> int:
            theirs = self._fingerprints.of(candidate.prompt.request.prompt, candidate.prompt.request.output)
            return sum(length for mark, length in theirs.items() if mark in marks)

        return max(map(self._seen.__getitem__, candidates), key=overlap, default=None)

    def _against(self, old: TokenizedRequest, new: TokenizedRequest, shared: int) -> tuple[tuple[Loss, ...], int]:
        """The losses, and the removed tokens."""
        theirs, ours = old.ids + old.output_ids, new.ids
        parting = shared_ids(theirs, ours)
        repeated = repeated_tokens(ours[shared:], theirs[parting:])
        if repeated < LEAST_REPEATED:
            return (), 0
        weighted: list[tuple[Cause, int]]
        if has_text(old.request.prompt) and has_text(new.request.prompt):
            window = (max(parting - _CONTEXT, 0), parting + 2 * _CONTEXT)
            rendered = excerpts(self._quote(replace(old, parts=(theirs,)), *window), self._quote(new, *window))
            weighted = compare(old.request, new.request, rendered, lambda: self._quote(new, 0, parting))
        else:
            weighted = [(cause, 1)] if (cause := token_ids.detect(theirs, ours, parting)) else []
        if not weighted:
            return (), 0
        total = sum(weight for _, weight in weighted)
        shares = [repeated * weight // total for _, weight in weighted]
        shares[0] += repeated - sum(shares)
        rewritten = any(cause.kind == "history_rewritten" for cause, _ in weighted)
        kept = repeated_tokens(theirs[parting:], ours[parting:]) if rewritten else len(theirs)
        losses = tuple(Loss(cause, share) for (cause, _), share in zip(weighted, shares, strict=True))
        return losses, max(len(theirs) - parting - kept, 0)
