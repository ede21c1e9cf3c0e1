"""Takes credentials out of a body before it is logged or recorded."""

import re
from typing import Any

_SECRET = re.compile(
    "api_?key|authoriz|authentic|passw|secret|headers|credentials|cookie|connection_?string|accesstoken"
    "|(^|_)(token|jwt|auth|(?<!cache_)key)$"
)
# What the model reads or wrote. A name in there is part of a prompt, such as a schema's property or a call's argument.
_CONTENT = frozenset(
    {"messages", "message", "input", "prompt", "system", "contents", "documents", "chat_template_kwargs"}
    | {"choices", "content", "output", "candidates"}
    | {"parametersJsonSchema", "input_schema", "inputSchema", "input_examples", "output_schema"}
    | {"schema", "json_schema", "guided_json", "structured_outputs", "responseSchema", "responseJsonSchema", "format"}
)
_ADDRESSES = ("url", "server_url", "api_base", "base_url")
_USER_OR_QUERY = re.compile(r"(?<=//)[^/]*@|\?.*", re.DOTALL)


def without_credentials(value: Any) -> Any:
    """Gateways take them beside the prompt, and MCP tools each bring their own. A reply can quote its tools."""
    if isinstance(value, list):
        return list(map(without_credentials, value))
    if not isinstance(value, dict):
        return value
    kept = {name: inner for name, inner in value.items() if not _SECRET.search(name.lower().replace("-", "_"))}
    for name, inner in kept.items():
        if name in _ADDRESSES and isinstance(inner, str):
            kept[name] = _USER_OR_QUERY.sub("", inner)
        elif name not in _CONTENT and not _is_schema(inner):
            kept[name] = without_credentials(inner)
    return kept


def _is_schema(value: Any) -> bool:
    """A tool's `parameters` are one. Those of an Azure data source are not, and hold its keys."""
    return isinstance(value, dict) and isinstance(value.get("properties"), dict)
