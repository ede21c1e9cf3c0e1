"""The fields that are known to matter to a cache. Only these are blamed where a log has no hits to compare with."""

import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from inspector.diagnosis.cause import Kind
from inspector.diagnosis.causes.cache import LOGPROBS_ADVICE, LOGPROBS_TITLE
from inspector.logs.fields import canonical


class KnownField(Struct, frozen=True):
    # For the end of its path, in snake case.
    pattern: str
    kind: Kind
    # `{}` stands for the path.
    title: str
    advice: str
    # Whether it does harm by being set, and not by changing; and the field that has to be set with it.
    is_flag: bool = False
    needs: str | None = None
    # A pattern for its harmful values, if only some are.
    value: str | None = None
    only_on: Literal["hosted", "own server"] | None = None


# The predictor follows these. They are here for a server whose rules it does not know.
_LOGPROBS = LOGPROBS_TITLE, LOGPROBS_ADVICE
_KNOWN = (
    KnownField(
        "cache_key|routing_key|(session_)?affinity(_key)?",
        "routing",
        "{} changes between requests that share a prefix",
        "Send one {} for all requests that share a prefix, such as one for each application. It decides which "
        "machine's cache a request reaches, so it must not be new for each request.",
    ),
    KnownField(
        "api_key(_hash|_id|_index|_alias|_name)?|authorization"
        "|(organi[sz]ation|org|workspace|project|account)(_id|_name)?",
        "routing",
        "Requests that share a prefix go out under another {}",
        "Accounts do not share a cache. Keep each conversation on one {}, and rotate between conversations.",
        only_on="hosted",
    ),
    KnownField(
        "provider(_name)?",
        "routing",
        "Requests that share a prefix are served by different providers",
        "Each host has a cache of its own. Pin each conversation to one: at OpenRouter, set `provider.order`, and "
        "`provider.allow_fallbacks` to false.",
    ),
    KnownField(
        "(host(name)?|deployment|region|location|upstream|backend|replica|instance|pod|node|worker|server|endpoint"
        "|dp_rank|parallel_rank)(_id|_index|_name|_addr|_url)?|served_by|api_base|base_url|model_id",
        "routing",
        "Requests that share a prefix are served by different hosts",
        "Each host has a cache of its own. Pin each conversation to one {}, with sticky routing by its session.",
    ),
    KnownField(
        "num_ctx|n_ctx|(ctx|context)_(size|length|len)|num_(gpu|batch|thread)|main_gpu|use_mmap",
        "setting_changed",
        "{} changes between requests, which reloads the model",
        "Send one {} with every request to this model, from every client. A reload empties the cache.",
        only_on="own server",
    ),
    KnownField(
        r"schema|response_format|text\.format",
        "setting_changed",
        "The output schema changes between requests that share a prefix",
        "The provider puts the schema before the prompt. Send one {} that covers every question, or describe the "
        "format at the end of the prompt.",
        only_on="hosted",
    ),
    KnownField(
        "keep_alive",
        "setting_changed",
        "{} unloads the model after each request",
        "Leave out {}, or set it to longer than the gaps between requests. The cache goes with the model.",
        value=r"0(\.0)?[smh]?",
        only_on="own server",
    ),
    KnownField("prompt_logprobs", "setting_changed", *_LOGPROBS, is_flag=True, only_on="own server"),
    KnownField(
        "logprob_start_len", "setting_changed", *_LOGPROBS, is_flag=True, needs="return_logprob", only_on="own server"
    ),
    KnownField("echo", "setting_changed", *_LOGPROBS, is_flag=True, needs="logprobs", only_on="own server"),
    KnownField(
        "skip_reading_prefix_cache|(no|disable|skip|bypass)(_prefix|_prompt)?_cache",
        "setting_changed",
        "Requests with {} read no cache",
        "Leave out {}.",
        is_flag=True,
    ),
    KnownField(
        "cache_prompt|(use|enable)(_prefix|_prompt)?_cach(e|ing)",
        "setting_changed",
        "Requests turn the cache off with {}",
        "Set {} to true.",
        value="false",
    ),
)


@lru_cache(maxsize=4096)
def known_field(path: str, is_own_server: bool) -> KnownField | None:
    name, place = canonical(path), "own server" if is_own_server else "hosted"
    fitting = (known for known in _KNOWN if known.only_on in (None, place))
    return next((known for known in fitting if re.search(f"(^|[._])({known.pattern})$", name)), None)
