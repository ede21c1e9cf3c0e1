"""How each API writes a message, a text, a tool and a breakpoint. The readers are in `logs/formats`."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, ClassVar

from engine.text.chat import TEXT_FIELDS, TOOL_REFERENCE, Message, content_text
from inspector.diagnosis.document import arguments_of
from inspector.logs.fields import Fields, mapping, objects, unquoted
from inspector.logs.formats import converse, frameworks, responses
from inspector.logs.formats.anthropic import TOOL_CHANGES
from inspector.logs.formats.content import as_json, content, part_text, text_part
from inspector.logs.formats.openai_chat import BILLING_HEADER
from inspector.logs.request import LOGGED_AT
from inspector.patching.paths import JsonPath, first_path, get, key_in, put

# The items of a body that read as one message. A tool's result has a turn to itself here, until they are joined.
Items = list[Any]


class OpenAIChat:
    """Also what the other dialects have in common with it."""

    route: ClassVar[str | None] = "/v1/chat/completions"
    # Of each field's possible places, the first is the usual one.
    messages: ClassVar[Sequence[JsonPath]] = (["messages"], ["prompt"], ["input"], ["text"])
    system: ClassVar[Sequence[JsonPath]] = (["system"], ["system_prompt"], ["system_message"], ["instructions"])
    tools: ClassVar[Sequence[JsonPath]] = (["tools"], ["functions"])
    max_tokens: ClassVar[Sequence[JsonPath]] = (["max_tokens"], ["max_completion_tokens"])
    effort: ClassVar[JsonPath] = ["reasoning_effort"]
    # Whether a system prompt is never among the messages, and whether content may be a string.
    has_system_apart: ClassVar[bool] = False
    takes_strings: ClassVar[bool] = True

    def split(self, items: Items) -> Iterator[Items]:
        return ([item] for item in items)

    def joined(self, messages: Sequence[tuple[Items, bool]]) -> Items:
        """Each comes with whether it was a whole turn of this body."""
        return [item for items, _ in messages for item in items]

    def empty(self, message: Message) -> Items:
        """For a message that no record has. It gets its content afterwards."""
        made = {key: value for key, value in message.items() if key not in (LOGGED_AT, "content", "tool_calls")}
        calls = [
            put(call, ["function", "arguments"], _arguments(call["function"])) for call in message.get("tool_calls", ())
        ]
        return [made | ({"tool_calls": calls} if calls else {})]

    def content(self, items: Items) -> JsonPath:
        return first_path(items, *((0, key) for key in ("content", "text", "value")))

    def text_of(self, block: Any) -> str | None:
        """None for a block that is not part of its message's content."""
        return content_text(content([block], "", set()))

    def with_text(self, block: Any, text: str, role: object) -> Any:
        """`block` keeps its other fields if it is a text."""
        key = TEXT_FIELDS.get(get(block, ["type"]) or "text")
        return put(block, [key], text) if key and get(block, [key]) is not None else self.text(text, role)

    def text(self, text: str, role: object) -> Fields:
        return text_part(text)

    def marked(self, blocks: Items, at: int, mark: Fields) -> Items:
        return [*blocks[:at], {**blocks[at], **mark}, *blocks[at + 1 :]]

    def call(self, items: Items, number: int) -> JsonPath:
        return 0, "tool_calls", number

    def result(self, items: Items) -> JsonPath | None:
        """Where a tool's result is one block, which takes the mark."""
        return None

    def tool_list(self, tools: Items) -> Items:
        """One item for each tool."""
        return tools

    def tool_field(self, tools: Items) -> Items:
        return tools

    def tool(self, function: Fields) -> Fields:
        return {"type": "function", "function": function}

    def function(self, tool: Fields) -> JsonPath:
        return ["function"] if "function" in tool else []

    def schema(self, function: Fields) -> JsonPath:
        return first_path(function, ["parameters"], ["input_schema"], ["parametersJsonSchema"])

    def setting(self, body: Fields, name: str) -> JsonPath:
        return first_path(body, [name], *([holder, name] for holder in frameworks.PARAMETERS))

    def reply(self, response: Fields) -> Items:
        """As the next turn would send it back."""
        message = get(response, ["choices", 0, "message"]) or response.get("message")
        sent = {key: value for key, value in mapping(message).items() if value or key == "content"}
        return [sent] if sent else []


class Ollama(OpenAIChat):
    route = "/api/chat"
    max_tokens = (["options", "num_predict"],)
    effort = ("think",)

    def marked(self, blocks: Items, at: int, mark: Fields) -> Items:
        raise ValueError("Ollama's API has no breakpoints.")


class Responses(OpenAIChat):
    route = "/v1/responses"
    messages = (["input"],)
    system = (["instructions"],)
    max_tokens = (["max_output_tokens"],)
    effort = ("reasoning", "effort")

    def split(self, items: Items) -> Iterator[Items]:
        places = (message[LOGGED_AT] for message in responses.convert(objects(items, ""), "", set()))
        starts = [int(place[1 : place.index("]")]) for place in places]
        return (items[start:end] for start, end in zip(starts, [*starts[1:], len(items)], strict=False))

    def empty(self, message: Message) -> Items:
        if message.get("role") == "tool":
            return [{"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": ""}]
        calls = [
            {
                "type": "function_call",
                "call_id": call.get("id"),
                **call["function"],
                "arguments": _arguments(call["function"]),
            }
            for call in message.get("tool_calls", ())
        ]
        return [{"role": message.get("role")}, *calls] if message.get("content") or not calls else calls

    def content(self, items: Items) -> JsonPath:
        at = next((at for at, item in enumerate(items) if "role" in item), None)
        return (0, "output") if at is None else (at, "content")

    def text(self, text: str, role: object) -> Fields:
        return {"type": "output_text" if role == "assistant" else "input_text", "text": text}

    def tool(self, function: Fields) -> Fields:
        return {"type": "function", **function}

    def reply(self, response: Fields) -> Items:
        return list(response.get("output") or ())


class Anthropic(OpenAIChat):
    route: ClassVar[str | None] = "/v1/messages"
    effort: ClassVar[JsonPath] = ("output_config", "effort")
    has_system_apart = True
    blocks_key: ClassVar[str] = "content"

    def kind(self, block: Any) -> object:
        return get(block, ["type"])

    def blocks(self, item: Any) -> Items:
        blocks = get(item, [self.blocks_key])
        return blocks if isinstance(blocks, list) else []

    def split(self, items: Items) -> Iterator[Items]:
        for item in items:
            results, rest = list[Items](), list[Any]()
            latest = rest
            for block in self.blocks(item):
                if self.kind(block) == "tool_result":
                    results.append(latest := [])
                elif self.kind(block) != "cache_point":
                    latest = rest
                latest.append(block)
            for blocks in results:
                yield [item if blocks == self.blocks(item) else put(item, [self.blocks_key], blocks)]
                # The tools that a search found read as a second message.
                found = self.blocks(blocks[0])
                if any(get(part, ["type"]) == TOOL_REFERENCE for part in found):
                    yield []
            if rest or not results:
                yield [put(item, [self.blocks_key], rest) if results else item]

    def joined(self, messages: Sequence[tuple[Items, bool]]) -> Items:
        """The results of one turn's calls, and what the user adds to them, have to be in one turn."""
        turns: Items = []
        for item, is_whole in ((item, is_whole) for items, is_whole in messages for item in items):
            earlier = self.blocks(turns[-1]) if turns else []
            kinds = set(map(self.kind, earlier)) - {"cache_point"}
            may_join = kinds == {"tool_result"} and self.blocks(item) and not is_whole
            if may_join and get(item, ["role"]) == get(turns[-1], ["role"]):
                turns[-1] = put(turns[-1], [self.blocks_key], earlier + self.blocks(item))
            else:
                turns.append(item)
        return turns

    def empty(self, message: Message) -> Items:
        if message.get("role") == "tool":
            return [{"role": "user", self.blocks_key: [self.result_block(message.get("tool_call_id"))]}]
        calls = [
            self.call_block(call.get("id"), call["function"]["name"], json.loads(arguments_of(call["function"])))
            for call in message.get("tool_calls", ())
        ]
        text = [self.text("", message.get("role"))] if message.get("content") else []
        return [{"role": message.get("role"), self.blocks_key: text + calls if calls else ""}]

    def result_block(self, call_id: object) -> Fields:
        return {"type": "tool_result", "tool_use_id": call_id}

    def call_block(self, call_id: object, name: object, arguments: object) -> Fields:
        return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}

    def content(self, items: Items) -> JsonPath:
        result = self.result(items)
        return (*result, "content") if result else (0, "content")

    def text_of(self, block: Any) -> str | None:
        if self.kind(block) in TOOL_CHANGES:
            return as_json(block, set())
        if self.kind(block) in ("tool_use", "thinking", "cache_point", TOOL_REFERENCE):
            return None
        text = part_text(block, "", set())
        return None if text.startswith(BILLING_HEADER) else text

    def call(self, items: Items, number: int) -> JsonPath:
        calls = [at for at, block in enumerate(self.blocks(items[0])) if self.kind(block) == "tool_use"]
        return (0, self.blocks_key, calls[number]) if calls else super().call(items, number)

    def result(self, items: Items) -> JsonPath | None:
        return (0, self.blocks_key, 0) if self.kind(get(items, [0, self.blocks_key, 0])) == "tool_result" else None

    def tool(self, function: Fields) -> Fields:
        # OpenAI's dialect lets a tool go without parameters, and Anthropic's does not.
        rest = {key: value for key, value in function.items() if key != "parameters"}
        return {**rest, "input_schema": function.get("parameters", {"type": "object"})}

    def reply(self, response: Fields) -> Items:
        return [{"role": "assistant", "content": response["content"]}] if "content" in response else []


class Converse(Anthropic):
    route = None
    tools = (["toolConfig", "tools"],)
    max_tokens = (["inferenceConfig", "maxTokens"],)
    effort = ("additionalModelRequestFields", "output_config", "effort")
    takes_strings = False

    def kind(self, block: Any) -> object:
        read = converse.blocks([block], "") if isinstance(block, dict) else []
        return read[0]["type"] if read else "cache_point"

    def result_block(self, call_id: object) -> Fields:
        return {"toolResult": {"toolUseId": call_id}}

    def call_block(self, call_id: object, name: object, arguments: object) -> Fields:
        return {"toolUse": {"toolUseId": call_id, "name": name, "input": arguments}}

    def content(self, items: Items) -> JsonPath:
        result = self.result(items)
        return (*result, "toolResult", "content") if result else (0, "content")

    def text_of(self, block: Any) -> str | None:
        return next(map(Anthropic().text_of, converse.blocks([block], "")), None)

    def with_text(self, block: Any, text: str, role: object) -> Any:
        if get(block, ["json"]) is not None and isinstance(value := unquoted(text), dict):
            return {"json": value}
        inner = ["guardContent", "text", "text"]
        return put(block, inner, text) if get(block, inner) else self.text(text, role)

    def text(self, text: str, role: object) -> Fields:
        return {"text": text}

    def marked(self, blocks: Items, at: int, mark: Fields) -> Items:
        [settings] = mark.values()
        ttl = {"ttl": settings["ttl"]} if "ttl" in settings else {}
        return [*blocks[: at + 1], {"cachePoint": {"type": "default", **ttl}}, *blocks[at + 1 :]]

    def tool_list(self, tools: Items) -> Items:
        return [tool for tool in tools if not get(tool, ["cachePoint"])]

    def tool(self, function: Fields) -> Fields:
        spec = super().tool(function)
        schema = spec.pop("input_schema")
        return {"toolSpec": {**spec, "inputSchema": {"json": schema}}}

    def function(self, tool: Fields) -> JsonPath:
        return ["toolSpec"]

    def schema(self, function: Fields) -> JsonPath:
        return ["inputSchema", "json"]

    def setting(self, body: Fields, name: str) -> JsonPath:
        if name == "tool_choice":
            return ["toolConfig", "toolChoice"]
        if name == "service_tier":
            return ["serviceTier", "type"]
        return first_path(body, ["additionalModelRequestFields", name], [name])

    def reply(self, response: Fields) -> Items:
        return list(filter(None, [get(response, ["output", "message"])]))


class Gemini(Anthropic):
    route = None
    messages = (["contents"],)
    system = (["systemInstruction", "parts"], ["config", "systemInstruction", "parts"])
    tools = (["tools"], ["config", "tools"])
    takes_strings = False
    blocks_key = "parts"

    def kind(self, block: Any) -> object:
        kinds = {"functionResponse": "tool_result", "functionCall": "tool_use", "thought": "thinking"}
        return next((kind for key, kind in kinds.items() if get(block, [key])), "text")

    def empty(self, message: Message) -> Items:
        [item] = super().empty(message)
        return [{**item, "role": "model"} if item["role"] == "assistant" else item]

    def result_block(self, call_id: object) -> Fields:
        return {"functionResponse": {"name": call_id, "response": {}}}

    def call_block(self, call_id: object, name: object, arguments: object) -> Fields:
        return {"functionCall": {**({"id": call_id} if call_id else {}), "name": name, "args": arguments}}

    def content(self, items: Items) -> JsonPath:
        """A result has to stay an object, so text that is added to it becomes the next part."""
        return first_path(items, (0, "parts"), (0, "content"))

    def text_of(self, block: Any) -> str | None:
        read = frameworks.plain_messages([{"role": "user", "parts": [block]}])[0]["content"]
        text = read if isinstance(read, str) else part_text(read[0], "", set())
        return text if text or block == {"text": ""} else None

    def with_text(self, block: Any, text: str, role: object) -> Any:
        if self.kind(block) != "tool_result":
            return super().with_text(block, text, role)
        value = unquoted(text)
        return put(block, ["functionResponse", "response"], value if isinstance(value, dict) else {"output": text})

    def text(self, text: str, role: object) -> Fields:
        return {"text": text}

    def marked(self, blocks: Items, at: int, mark: Fields) -> Items:
        raise ValueError("Gemini's API has no breakpoints.")

    def tool_list(self, tools: Items) -> Items:
        listed: Items = []
        for tool in tools:
            listed += get(tool, ["functionDeclarations"]) or ()
            declared = key_in(tool, "functionDeclarations")
            listed += ({key: value} for key, value in tool.items() if key != declared and value is not None)
        return listed

    def tool_field(self, tools: Items) -> Items:
        functions = list(takewhile(lambda tool: "name" in tool, tools))
        if functions:
            return [{"functionDeclarations": functions}, *self.tool_field(tools[len(functions) :])]
        return tools and [tools[0], *self.tool_field(tools[1:])]

    def tool(self, function: Fields) -> Fields:
        return function

    def reply(self, response: Fields) -> Items:
        return list(filter(None, [get(response, ["candidates", 0, "content"])]))


def _arguments(function: Fields) -> str:
    return function["arguments"] if isinstance(function["arguments"], str) else arguments_of(function)


Dialect = OpenAIChat
CHAT = OpenAIChat()
# By the names of their formats. A body of any other format is taken for OpenAI's.
DIALECTS: dict[str, Dialect] = {
    "ollama": Ollama(),
    "responses": Responses(),
    "anthropic": Anthropic(),
    "converse": Converse(),
    "gemini": Gemini(),
}
