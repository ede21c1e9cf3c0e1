"""Gives a log's requests their block keys, for any block size."""

from array import array
from collections.abc import Hashable
from hashlib import blake2b
from typing import TYPE_CHECKING

from msgspec import Struct

from engine.cache.keys import MAX_TOKEN_ID, KeyChain
from engine.cache.runs import KeyRuns
from engine.cache.spec import CacheSpec
from engine.text.chat import Chat, content_text
from inspector.predict.blocks.token_tree import Path, TokenTree
from inspector.prompts.tokenized import TokenizedRequest

if TYPE_CHECKING:
    from inspector.predict.blocks.deployment import Deployment

# Longer than any model's reply. A logged count above it is a mistake, and would only fill the memory.
_LONGEST_REPLY = 1 << 20


class KeyedRequest(Struct, frozen=True, gc=False):
    """A request that can be replayed many times. Its keys compare only with those of the same maker."""

    prompt: TokenizedRequest
    # Of its prompt and reply.
    path: Path = ()
    total_tokens: int = 0
    # How many of its leading ids an earlier request of its tenant had.
    known_ids: int = 0
    # What a sticky router goes by. None where there is one replica.
    session: Hashable = None

    def keys(self, block_size: int) -> KeyRuns:
        """A block is on the branch that has its last token."""
        runs, start, size = [], 0, block_size // self.prompt.tokens_per_id
        for branch, num_ids in self.path:
            if (end := num_ids // size) > start:
                runs.append((branch, start, start := end))
        return KeyRuns(runs)

    def without_text(self) -> "KeyedRequest":
        """It replays the same, unless llama-server's `--cache-reuse` is on."""
        return KeyedRequest(self.prompt.without_text(), self.path, self.total_tokens, self.known_ids, self.session)

    def chain(self, spec: CacheSpec, *, in_runs: bool) -> KeyChain:
        """A cache that works block by block is quicker on a plain list."""
        chain, keys = KeyChain(b"", spec.block_size), self.keys(spec.block_size)
        # A cache only compares and slices its keys, so these serve as well as hashes.
        chain.keys = keys if in_runs else list(keys)  # type: ignore[assignment, arg-type]
        if spec.slots and spec.slots.reuse:
            chain.token_ids = self.prompt.ids + self.prompt.output_ids
        return chain


def reply_of(prompt: TokenizedRequest, *, is_stepped: bool) -> "tuple[array[int], int]":
    """The ids of its reply that get KV, and its length in tokens with them."""
    length, logged = prompt.num_tokens, prompt.request.output_length
    if not is_stepped or prompt.output_ids or not logged:
        return prompt.output_ids, length + len(prompt.output_ids)
    # How long a request runs decides how busy the server is. Ids that no prompt has stand in for its reply.
    total = length + min(logged, _LONGEST_REPLY) - 1
    return array("I", [MAX_TOKEN_ID - prompt.index]) * (prompt.ids_in(total) - prompt.ids_in(length)), total


class KeyMaker:
    def __init__(self, deployment: "Deployment", *, as_one_model: bool = False) -> None:
        """With `as_one_model`, requests share blocks whatever model or adapter they name."""
        self._deployment, self._spec, self._as_one_model = deployment, deployment.cache, as_one_model
        self._tree = TokenTree()
        # By branch, the latest prompts to have gone so far on it, newest first: how far, their conversation, and
        # how many ids a prompt must share to go on from them.
        self._latest: dict[int, list[tuple[int, int, int]]] = {}

    def of(self, prompt: TokenizedRequest, changed_from: KeyedRequest | None = None) -> KeyedRequest:
        """A fixed prompt stays in the conversation of the request that it was `changed_from`."""
        request, (output, total) = prompt.request, reply_of(prompt, is_stepped=self._deployment.step_ms is not None)
        model, salt = ("", None) if self._spec.slots else (prompt.model, request.salt or None)
        named = None if self._as_one_model else (model, request.adapter or None)
        path, known = self._tree.add((named, salt, prompt.tokens_per_id), b"".join((*prompt.parts, output)))
        if self._deployment.replicas == 1:
            return KeyedRequest(prompt, path, total, known)
        session = _session(prompt) or (
            changed_from.session if changed_from else self._conversation(prompt, path, known)
        )
        return KeyedRequest(prompt, path, total, known, session)

    def _conversation(self, prompt: TokenizedRequest, path: Path, known: int) -> int:
        """The index of its conversation's first request. A prompt that continues an earlier one is in the same."""
        matched = next(branch for branch, end in path if end >= known)
        nearest = (turn for turn in self._latest.get(matched, ()) if turn[0] >= known)
        _, first, needed = next(nearest, (0, prompt.index, 0))
        first = first if known >= needed else prompt.index
        for branch, end in path:
            further = (turn for turn in self._latest.get(branch, ()) if turn[0] > end)
            self._latest[branch] = [(end, first, prompt.continued_from), *further]
        return first


def _session(prompt: TokenizedRequest) -> Hashable:
    request = prompt.request
    if request.session or request.user or not isinstance(request.prompt, Chat):
        return request.session or request.user
    for message in request.prompt.messages:
        if message.get("role") == "user":
            return blake2b(ascii((request.salt, content_text(message["content"]))).encode(), digest_size=12).digest()
    return None
