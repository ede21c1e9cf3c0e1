"""The attributor's work on text: which earlier request a prompt repeats, and why that was not its prefix."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.alignment import Alignment, align, has_history
from inspector.diagnosis.cause import Loss
from inspector.diagnosis.causes import side_request, token_ids
from inspector.diagnosis.compare import WeightedCause, compare
from inspector.diagnosis.edits import OFTEN, share_sent_again
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.parting import TokenBreak
from inspector.diagnosis.relatives import Applications, Fingerprints, Histories, Relatives
from inspector.diagnosis.steady_causes import SteadyCauses
from inspector.diagnosis.windows import repeated_tokens
from inspector.logs.request import Hashes, Prompt, Request, has_text
from inspector.prompts.encoder import Encoder
from inspector.prompts.prefix_index import ID_BYTES, PrefixIndex, shared_ids
from inspector.prompts.tokenized import TokenizedRequest

# A request is diagnosed if it repeats this many tokens: two blocks of the usual size.
LEAST_REPEATED = 32
# Forgetting walks all that is known, so it waits until the limits are passed by this factor.
_SLACK = 1.25
# A request that branches off, as a regenerated reply does, is looked for this many turns back.
_BRANCH_DEPTH = 3
# A new conversation is looked for in other chats' later turns only if more of its tokens are in no opening.
_SHORT_QUESTION = 128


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
    # Whether it trims a conversation that was trimmed shortly before, or by little.
    trims_often: bool = False
    # The index of the turn before it in its conversation.
    previous: int | None = None

    @property
    def changed_tokens(self) -> int:
        return sum(tokens for _, tokens in self.losses) if self.losses else 0

    @property
    def earlier(self) -> TokenizedRequest | None:
        """The request to show it against."""
        return self.relative or self.nearest


NOT_COMPARED = Diagnosis(0, 0, None)


class _Seen(Struct, frozen=True, eq=False):
    prompt: TokenizedRequest
    application: int
    # In the diagnoser's numbering: this request, the turn before it, and the first turn of its conversation.
    number: int
    previous: int | None
    first: int
    # None if its conversation was never trimmed.
    turns_since_trim: int | None
    # How many ids it adds to what is kept in memory.
    size: int


class _Relative(Struct, frozen=True):
    seen: _Seen
    # Given if it is the turn before, and its messages have to be compared.
    alignment: Alignment | None = None
    # Whether it is the turn before, and its history came back as it was. Only naming the break needs it aligned.
    is_unedited: bool = False

    @property
    def is_turn(self) -> bool:
        return self.is_unedited or self.alignment is not None


class Diagnoser:
    def __init__(self, encoder: Encoder, memory: Memory, steady: SteadyCauses | None = None) -> None:
        self.has_forgotten = False
        self._encoder, self._steady = encoder, steady
        self._most_requests, self._most_ids = memory.requests, memory.ids
        self._chats_share_ids = memory.branches is not None
        self._fingerprints = Fingerprints(memory.text)
        self._prefixes = PrefixIndex()
        self._relatives, self._histories = Relatives(), Histories()
        self._applications = Applications()
        # Requests are numbered here as they come, since a log's own order may be another.
        self._seen: OrderedDict[int, _Seen] = OrderedDict()
        self._number_of: dict[int, int] = {}
        # By a conversation's first request, its latest.
        self._latest_turn: dict[int, int] = {}
        self._num_seen = self._num_ids = 0

    def observe(self, prompt: TokenizedRequest, known_ids: int = 0) -> Diagnosis:
        """The request's reply is not looked at, as a live source does not have it yet.

        `known_ids` is the length of the prefix that it shares with any earlier request, even one forgotten here.
        """
        request, ids, number = prompt.request, b"".join(prompt.parts), self._num_seen
        matched, found = self._prefixes.add(id_space := prompt.id_space, number, ids)
        nearest = None if found is None else self._seen[found]
        shared = prompt.tokens_in(max(matched, min(known_ids, len(ids) // ID_BYTES)) if self.has_forgotten else matched)
        continued = nearest if nearest and nearest.prompt.is_continued_by(matched) else None
        diagnosis = Diagnosis(0, shared, nearest.prompt if nearest else None)
        # The request whose application it joins, and whether that is the turn before it.
        before, is_turn, application = continued, False, 0
        if not isinstance(request.prompt, Hashes):
            partition = id_space, request.salt
            relative = self._later_turn(prompt, continued) if continued else self._turn_before(prompt, partition)
            grown_from = continued or (relative.seen if relative else None)
            if not grown_from:
                relative = self._relative(prompt, nearest, shared)
            # A prompt that was sent again with its fix differs from the earlier ones on purpose.
            if relative and prompt.num_tokens - shared >= LEAST_REPEATED and request.fix_of is None:
                diagnosis = self._against(relative, prompt, diagnosis)
            if relative and (relative.is_turn or _are_one_application(diagnosis)):
                before = relative.seen
            self._index_fingerprints(request, partition, grown_from)
            # A turn that hit needs no entry, as its next one most likely will too.
            if not continued and isinstance(request.prompt, Chat):
                self._histories.add(partition, number, request.prompt)
            is_turn = bool(relative and relative.is_turn) or (before is continued and _adds_a_turn(prompt, before))
            application = self._applications.assign(request.prompt, number, before.application if before else None)
        since = before.turns_since_trim if before else None
        if diagnosis.losses and any(cause.trims for cause, _ in diagnosis.losses):
            small_step = 2 * diagnosis.removed_tokens < diagnosis.changed_tokens
            diagnosis = replace(diagnosis, trims_often=since is not None and (since < OFTEN or small_step))
            since = 0
        elif since is not None:
            since += 1
        turn = before if is_turn else None
        previous, first = (turn.number, turn.first) if turn else (None, number)
        size = len(ids) // ID_BYTES
        if self._chats_share_ids and isinstance(request.prompt, Chat):
            size -= matched
        self._remember(_Seen(prompt, application, number, previous, first, since, size))
        return replace(diagnosis, application=application, previous=turn.prompt.index if turn else None)

    def add_reply(self, prompt: TokenizedRequest) -> None:
        request = prompt.request
        if request.output is not None and (number := self._number_of.get(request.index)) is not None:
            self._seen[number] = replace(self._seen[number], prompt=prompt)
            self._prefixes.add(prompt.id_space, number, b"".join((*prompt.parts, prompt.output_ids)))
            fingerprints = partial(self._fingerprints.of_reply, request.prompt, request.output)
            self._relatives.add_later((prompt.id_space, request.salt), number, fingerprints)

    def _index_fingerprints(self, new: Request, partition: Hashable, grown_from: _Seen | None) -> None:
        if grown_from and not self._relatives.has_successor(grown_from.number):
            old = grown_from.prompt.request
            if (
                isinstance(chat := new.prompt, Chat)
                and old.salt == new.salt
                and (known := _messages_kept(old.prompt, chat))
            ):
                fingerprints = partial(self._fingerprints.of_added, chat, known)
                self._relatives.add_later(partition, self._num_seen, fingerprints, grown_from.number)
                return
        if isinstance(new.prompt, Chat) and has_history(new.prompt):
            self._relatives.add_later(partition, self._num_seen, partial(self._fingerprints.of, new.prompt))
        else:
            self._relatives.add_opening(partition, self._num_seen, self._fingerprints.of(new.prompt))

    def _turn_before(self, prompt: TokenizedRequest, partition: Hashable) -> _Relative | None:
        """The quick way, for a chat whose history is as it was."""
        chat = prompt.request.prompt
        number = self._histories.before(partition, chat) if isinstance(chat, Chat) else None
        if number is None or self._relatives.has_successor(number) or not (seen := self._seen.get(number)):
            return None
        if not _messages_kept((old := seen.prompt.request).prompt, chat):
            return None
        if old.output is None and _is_plain_turn(old.prompt) and _is_plain_turn(chat):
            return _Relative(seen, is_unedited=True)
        return _Relative(seen, alignment) if (alignment := align(old, prompt.request)) else None

    def _remember(self, new: _Seen) -> None:
        seen, prompt = self._seen, new.prompt
        if prompt.request.output is not None:
            prompt = replace(prompt, request=replace(prompt.request, output=None), output_ids=prompt.output_ids[:0])
            new = replace(new, prompt=prompt)
        seen[new.number], self._number_of[prompt.request.index] = new, new.number
        if new.previous is not None:
            self._latest_turn[new.first] = new.number
        self._num_seen += 1
        self._num_ids += new.size
        if len(seen) > _SLACK * self._most_requests or self._num_ids > _SLACK * self._most_ids:
            while len(seen) > 1 and (len(seen) > self._most_requests or self._num_ids > self._most_ids):
                oldest = seen.popitem(last=False)[1]
                self._number_of.pop(oldest.prompt.index, None)
                self._num_ids -= oldest.size
            for index in (self._prefixes, self._relatives, self._histories, self._applications):
                index.forget(next(iter(seen)))
            self._latest_turn = {first: latest for first, latest in self._latest_turn.items() if latest in seen}
            self.has_forgotten = True

    def _later_turn(self, prompt: TokenizedRequest, continued: _Seen) -> _Relative | None:
        """For a prompt that begins with all of an earlier one. Turns in between may have had another opening."""
        if not isinstance(prompt.request.prompt, Chat):
            closest = next(iter(self._candidates(prompt, continued, 0)), continued)
            if _spans_the_break(closest.prompt, prompt, continued.prompt.num_tokens + len(continued.prompt.output_ids)):
                return _Relative(closest)
        latest = self._seen.get(self._latest_turn.get(continued.first, -1))
        if latest and latest.number > continued.number and (found := align(latest.prompt.request, prompt.request)):
            return _Relative(latest, found)
        output = continued.prompt.output_ids
        if output and prompt.ids[continued.prompt.num_tokens :][: len(output)] != output:
            return _Relative(continued, align(continued.prompt.request, prompt.request))
        return None

    def _candidates(self, prompt: TokenizedRequest, nearest: _Seen | None, shared: int) -> list[_Seen]:
        """Earlier requests of its tenant. The first has most of the text that missed."""
        request, partition = prompt.request, (prompt.id_space, prompt.request.salt)
        fingerprints = self._fingerprints.of_missed(request.prompt, nearest.prompt.request.prompt if nearest else None)

        def overlap(candidate: _Seen) -> tuple[int, int]:
            offered = self._fingerprints.of(candidate.prompt.request.prompt, candidate.prompt.request.output)
            return sum(length for key, length in offered.items() if key in fingerprints), candidate.number

        is_short = isinstance(request.prompt, Chat) and not has_history(request.prompt)
        if is_short and (missed := prompt.num_tokens - shared) > _SHORT_QUESTION:
            is_short = missed * self._relatives.share_in_no_opening(partition, fingerprints) <= _SHORT_QUESTION
        numbers = self._relatives.candidates(partition, fingerprints, only_openings=is_short)
        # The nearest request may have all the text that missed, if only the template or the call ids part the two.
        same_tenant = [nearest.number] if nearest and nearest.prompt.request.salt == request.salt else []
        found = list(map(self._seen.__getitem__, dict.fromkeys((*numbers, *same_tenant))))
        return sorted(found, key=overlap, reverse=True) if len(found) > 1 else found

    def _relative(self, prompt: TokenizedRequest, nearest: _Seen | None, shared: int) -> _Relative | None:
        """The turn before it, if there is one. Else the request that has most of the text that missed."""
        request, candidates = prompt.request, self._candidates(prompt, nearest, shared)
        if not candidates:
            return None
        if isinstance(request.prompt, Chat) and has_history(request.prompt):
            for earlier in (*candidates, *self._turns_before(candidates[0])):
                if alignment := align(earlier.prompt.request, request):
                    return _Relative(earlier, alignment)
        closest = candidates[0]
        if (
            nearest
            and nearest is not closest
            and nearest in candidates
            and shared >= shared_ids(closest.prompt.ids, prompt.ids) + LEAST_REPEATED
            and not _spans_the_break(closest.prompt, prompt, shared)
            and not side_request.transcript(closest.prompt.request, request)
        ):
            # The difference from `closest` did not end the match, as `nearest` matched further.
            return _Relative(nearest)
        return _Relative(closest)

    def _turns_before(self, turn: _Seen) -> Iterator[_Seen]:
        for _ in range(_BRANCH_DEPTH):
            if turn.previous is None or turn.previous not in self._seen:
                return
            yield (turn := self._seen[turn.previous])

    def _against(self, relative: _Relative, new: TokenizedRequest, diagnosis: Diagnosis) -> Diagnosis:
        """The diagnosis with its losses added, if the prompt repeats enough of the relative."""
        token_break = TokenBreak.between(self._encoder, old := relative.seen.prompt, new)
        old_ids, new_ids, at = token_break.old_ids, token_break.new_ids, token_break.position
        repeated = repeated_tokens(new_ids[diagnosis.shared_tokens :], old_ids[at:])
        if relative.alignment:
            missed = new.num_tokens - diagnosis.shared_tokens
            repeated = max(repeated, round(missed * share_sent_again(relative.alignment)))
        if repeated < LEAST_REPEATED:
            return diagnosis
        weighted: list[WeightedCause]
        if has_text(old.request.prompt) and has_text(new.request.prompt):
            weighted = self._named(token_break, relative)
        else:
            weighted = [(cause, 1)] if (cause := token_ids.detect(old_ids, new_ids, at)) else []
        if not weighted:
            return diagnosis
        total = sum(weight for _, weight in weighted)
        shares = [repeated * weight // total for _, weight in weighted]
        shares[0] += repeated - sum(shares)
        trims = any(cause.trims for cause, _ in weighted)
        removed = len(old_ids) - at - repeated_tokens(old_ids[at:], new_ids[at:]) if trims else 0
        losses = tuple(Loss(cause, share) for (cause, _), share in zip(weighted, shares, strict=True))
        return replace(diagnosis, relative=old, losses=losses, removed_tokens=removed)

    def _named(self, token_break: TokenBreak, relative: _Relative) -> list[WeightedCause]:
        def causes() -> list[WeightedCause]:
            old, new = token_break.old.request, token_break.new.request
            return compare(token_break, align(old, new) if relative.is_unedited else relative.alignment)

        if self._steady is None:
            return causes()
        edits = len(relative.alignment.edits) if relative.alignment else 0
        place = relative.seen.application, token_break.position, relative.is_turn, edits
        return self._steady.at(place, token_break.new.index, causes)


def _messages_kept(old: Prompt, new: Prompt) -> int:
    """How many messages the old chat has, if the new one has its tools and all of them. The first may differ."""
    if not (isinstance(old, Chat) and isinstance(new, Chat) and old.tools == new.tools):
        return 0
    return len(old.messages) if old.messages[1:] == new.messages[1 : len(old.messages)] else 0


def _is_plain_turn(chat: Prompt) -> bool:
    """Whether it has one system message, and what follows that begins and ends with the user."""
    if not isinstance(chat, Chat) or chat.continue_final_message:
        return False
    return [message.get("role") for message in (*chat.messages[:2], chat.messages[-1])] == ["system", "user", "user"]


def _spans_the_break(other: TokenizedRequest, prompt: TokenizedRequest, matched: int) -> bool:
    """Whether the other has the text on both sides of the place where the prompt's match ended, in one stretch."""
    stretch = prompt.ids[max(matched - LEAST_REPEATED, 0) : matched + LEAST_REPEATED]
    return len(stretch) == 2 * LEAST_REPEATED and stretch.tobytes() in other.ids.tobytes()


def _are_one_application(diagnosis: Diagnosis) -> bool:
    """Text that two requests share after different openings does not make them one."""
    return any(not (cause.kind == "diverged" and cause.may_be_chance) for cause, _ in diagnosis.losses[:1])


def _adds_a_turn(prompt: TokenizedRequest, continued: _Seen | None) -> bool:
    old, new = continued and continued.prompt.request.prompt, prompt.request.prompt
    return isinstance(old, Chat) and isinstance(new, Chat) and len(new.messages) > len(old.messages)
