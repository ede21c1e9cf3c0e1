"""Keeps credentials out of what the proxy logs, records and prints.

A list of secret names would always miss some. So a string is kept only if each key on the way to it is known to belong
to an API, or to be a label. Any other string becomes a digest.
"""

import os
import re
from collections.abc import Iterable
from enum import Enum, auto
from hashlib import blake2b
from typing import Any

from inspector.logs.fields import canonical


class _Rule(Enum):
    """What a key's value is taken for."""

    UNKNOWN = auto()
    # Text for the model, such as a schema or a call's arguments. Any key in there is part of the prompt.
    VERBATIM = auto()
    # A string, or an object of more API fields.
    FIELD = auto()
    # An object of API fields, and never a string.
    OBJECT = auto()
    LABELS = auto()
    TOOL = auto()
    # Text, a message, or a block of content. Blocks that only a provider can render are counted as their JSON.
    CONTENT = auto()
    MEDIA_SOURCE = auto()
    MEDIA_URL = auto()
    SERVER_URL = auto()
    # A tool is counted as its JSON. The digest of a token that is renewed would look like a change to the prompt.
    LEFT_OUT = auto()


def _each(rule: _Rule, names: str) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_LABELS = _each(
    _Rule.FIELD,
    """user user_id safety_identifier tenant tenant_id session session_id conversation_id prompt_cache_key release
    version app_version client_version service service.version app application environment""",
)
_SCHEMAS = _each(_Rule.VERBATIM, "schema json_schema format response_schema response_json_schema grammar")
_API_FIELDS = {
    **_LABELS,
    **_SCHEMAS,
    # What selects a model, a partition of the cache, a stored prefix or a price.
    **_each(
        _Rule.FIELD,
        """model model_id model_version provider adapter lora_name lora_path lora_request cache_salt extra_key id_slot
        cache_prompt cache_control prompt_cache_breakpoint prompt_cache_options prompt_cache_retention ttl keep_alive
        cached_content previous_response_id conversation thread previous_message_id container service_tier custom_id
        speed inference_geo latency anthropic_version anthropic_beta betas""",
    ),
    # Settings.
    **_each(
        _Rule.FIELD,
        """type mode tool_choice function_call allowed_function_names tool stop stop_sequences bad_words thinking think
        thinking_level reasoning reasoning_effort effort context summary display verbosity response_format
        response_mime_type response_modalities modalities media_resolution include truncation edits trigger keep
        exclude_tools category threshold samplers chat_template template suffix""",
    ),
    # Messages and replies.
    **_each(
        _Rule.FIELD,
        """id request_id response_id object role name description text value refusal reasoning_content tool_calls
        function custom tool_call_id tool_name phase status response completion generation finish_reason stop_reason
        stop_sequence stop_type done_reason matched_stop reason system_fingerprint timestamp created created_at
        create_time""",
    ),
    **_each(
        _Rule.OBJECT,
        """extra_body extra_json model_parameters optional_params invocation_params config options sampling_params
        generation_config thinking_config inference_config performance_config additional_model_request_fields
        output_config tool_config function_calling_config safety_settings context_management stream_options
        response_metadata mcp_servers messages message choices candidates meta_info incomplete_details diagnostics
        cache_miss_reason prompt_cache_diagnostics""",
    ),
    **_each(
        _Rule.VERBATIM,
        """arguments args documents chat_template_kwargs prompt_variables prediction output_format text_format
        structured_outputs guided_json guided_regex guided_choice guided_grammar structural_tag regex ebnf
        reasoning_details annotations citations logprobs usage usage_metadata timings""",
    ),
    **_each(
        _Rule.CONTENT,
        """prompt input inputs instruction instructions system system_prompt system_message system_instruction contents
        content parts output thinking_blocks""",
    ),
    **_each(_Rule.LABELS, "metadata request_metadata litellm_metadata labels"),
    **_each(_Rule.TOOL, "tools functions"),
    **_each(_Rule.MEDIA_URL, "images image_data audio_data video_data"),
    "url": _Rule.SERVER_URL,
}
_TOOL_FIELDS = {
    **_SCHEMAS,
    **_each(
        _Rule.TOOL,
        """type name description function custom tools tool_spec system_tool function_declarations behavior
        cache_control cache_point prompt_cache_breakpoint ttl server_label server_description connector_id
        mcp_server_name container file_ids memory_limit network_policy environment container_id skills skill_id version
        execution model mode size quality background moderation output_format input_fidelity action caching
        google_search google_search_retrieval dynamic_retrieval_config file_search retrieval vertex_ai_search datastore
        computer_use""",
    ),
    **_each(
        _Rule.VERBATIM,
        """parameters parameters_json_schema input_schema output_schema response input_examples annotations
        allowed_callers allowed_tools require_approval allowed_domains blocked_domains exclude_domains user_location
        search_context_size search_content_types vector_store_ids filters ranking_options file_search_store_names
        metadata_filter""",
    ),
    **_each(_Rule.SERVER_URL, "server_url url"),
    **_each(_Rule.LEFT_OUT, "authorization authorization_token headers"),
}
_BLOCK_FIELDS = {
    **_each(_Rule.CONTENT, "content parts output message tool"),
    **_each(_Rule.TOOL, "tools definition"),
    **_each(_Rule.MEDIA_SOURCE, "source file_data"),
    **_each(_Rule.MEDIA_URL, "image_url audio_url video_url file_url"),
}
_MEDIA_FIELDS = _each(_Rule.MEDIA_URL, "url file_uri")
# For an object under each rule: the rules of its known keys, and the rule of any other key.
_KEYS = {
    _Rule.FIELD: (_API_FIELDS, _Rule.UNKNOWN),
    _Rule.OBJECT: (_API_FIELDS, _Rule.UNKNOWN),
    _Rule.LABELS: (_LABELS, _Rule.UNKNOWN),
    _Rule.TOOL: (_TOOL_FIELDS, _Rule.UNKNOWN),
    _Rule.CONTENT: (_BLOCK_FIELDS, _Rule.VERBATIM),
    _Rule.MEDIA_SOURCE: (_MEDIA_FIELDS, _Rule.VERBATIM),
    _Rule.MEDIA_URL: (_MEDIA_FIELDS, _Rule.VERBATIM),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_URL = re.compile(r"(?P<scheme>[\w+]+://)(?P<user>[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.DOTALL)
# Some services put the key into the path. A step such as `mcp` or `v1beta` is none.
_PLAIN_STEP = re.compile(r"[a-z_.-]{0,16}|v\d[a-z\d]{0,6}")
_LIST_INDEX = re.compile(r"\[[^]]*\]|\.(\d+|\*)(?=\.|$)")


class CredentialFilter:
    def __init__(self, kept_fields: Iterable[str] = (), key: bytes | None = None) -> None:
        """Each of `kept_fields` is a path in a body, such as `metadata.team`. It covers every item of a list."""
        paths = (re.sub(r"^(\$\.)?(request\.|response\.)?", ".", path) for path in kept_fields)
        self._kept = {canonical(_LIST_INDEX.sub("", path)) for path in paths}
        # It is never in the log, so nobody who has the log can test a guess against it.
        self._key = key or os.urandom(32)

    def body(self, value: Any) -> Any:
        """Of a request or a reply. Replies repeat fields of their requests, so both have the same rules."""
        return self._filtered(value, _Rule.OBJECT, "")

    def server_url(self, url: str) -> str:
        """Without its user and query, as they are no part of a prompt."""
        if not (parts := _URL.fullmatch(url)):
            return self._digest(url)
        steps = (step if _PLAIN_STEP.fullmatch(step) else self._digest(step) for step in parts["path"].split("/"))
        return parts["scheme"] + parts["host"] + "/".join(steps)

    def _media_url(self, url: str) -> str:
        """The query can hold a signature, but can also tell one image from another."""
        parts = _URL.fullmatch(url)
        if not parts or not (parts["user"] or parts["query"]):
            return url
        return f"{parts['scheme']}{parts['host']}{parts['path']}?{self._digest(url)}"

    def _filtered(self, value: Any, rule: _Rule, path: str) -> Any:
        if rule is _Rule.VERBATIM or path in self._kept:
            return value
        if isinstance(value, str):
            return self._string(value, rule)
        if isinstance(value, list):
            return [item if type(item) is int else self._filtered(item, rule, path) for item in value]
        if not isinstance(value, dict):
            return value
        if rule is _Rule.CONTENT and ("role" in value or value.get("type") in _TEXT_PARTS):
            rule = _Rule.FIELD
        known, otherwise = _KEYS.get(rule, ({}, _Rule.UNKNOWN))
        filtered = {}
        for key, inner in value.items():
            name = canonical(key)
            inner_rule, inner_path = known.get(name, otherwise), f"{path}.{name}"
            if name in ("prompt", "input") and isinstance(inner, dict) and rule is _Rule.OBJECT:
                # No API takes its prompt as one object. This names a stored prompt, or is the user's own data.
                inner_rule = _Rule.FIELD
            if inner_rule is not _Rule.LEFT_OUT or inner_path in self._kept:
                filtered[key] = self._filtered(inner, inner_rule, inner_path)
        return filtered

    def _string(self, text: str, rule: _Rule) -> str:
        match rule:
            case _Rule.FIELD | _Rule.TOOL | _Rule.CONTENT | _Rule.MEDIA_SOURCE:
                return text
            case _Rule.MEDIA_URL:
                return self._media_url(text)
            case _Rule.SERVER_URL:
                return self.server_url(text)
        return self._digest(text)

    def _digest(self, text: str) -> str:
        # The readers take an empty string for a field that is not set.
        if not text:
            return text
        return "digest:" + blake2b(text.encode(errors="surrogatepass"), key=self._key, digest_size=8).hexdigest()
