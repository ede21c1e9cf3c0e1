"""One conversation of two calls with a tool, as each API, tracer and archive would record it."""

import base64
import gzip
import json
import struct

import yaml

SYSTEM, QUESTION, RESULT, ANSWER = "You run a ferry desk.", "When is the next boat?", '{"leaves": "noon"}', "At noon."
SCHEMA = {"type": "object", "properties": {"pier": {"type": "string"}}}
ARGUMENTS = {"pier": "north"}
FUNCTION = {"name": "timetable", "description": "Departures.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "c1", "type": "function", "function": {"name": "timetable", "arguments": json.dumps(ARGUMENTS)}}
MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": RESULT},
]
PROMPT, CACHED, SECRET, START = 90, 64, "sk-do-not-show", 1_780_000_000

OPENAI = {"model": "m", "messages": MESSAGES, "tools": [TOOL]}
USAGE = {"prompt_tokens": PROMPT, "prompt_tokens_details": {"cached_tokens": CACHED}}
REPLY = {"choices": [{"message": {"role": "assistant", "content": ANSWER}}], "usage": USAGE}
CHUNKS = [*({"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("At ", "noon.")), {"usage": USAGE}]

GEMINI = {
    "systemInstruction": {"parts": [{"text": SYSTEM}]},
    "contents": [
        {"role": "user", "parts": [{"text": QUESTION}]},
        {
            "role": "model",
            "parts": [{"functionCall": {"id": "c1", "name": "timetable", "args": ARGUMENTS}, "thoughtSignature": "x"}],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"id": "c1", "name": "timetable", "response": json.loads(RESULT)}}],
        },
    ],
    "tools": [{"functionDeclarations": [FUNCTION]}],
}
GEMINI_URL = f"https://example.com/v1beta/models/m:streamGenerateContent?key={SECRET}"
GEMINI_CHUNKS = [
    {
        "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}],
        "usageMetadata": {"promptTokenCount": PROMPT, "cachedContentTokenCount": CACHED},
    }
    for text in ("At ", "noon.")
]

CONVERSE = {
    "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
    "messages": [
        {"role": "user", "content": [{"text": QUESTION}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", "name": "timetable", "input": ARGUMENTS}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"json": json.loads(RESULT)}]}}]},
    ],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "timetable", "description": "Departures.", "inputSchema": {"json": SCHEMA}}}]
    },
}
CONVERSE_USAGE = {"inputTokens": 20, "cacheReadInputTokens": CACHED, "cacheWriteInputTokens": 6}
CONVERSE_REPLY = {"output": {"message": {"role": "assistant", "content": [{"text": ANSWER}]}}, "usage": CONVERSE_USAGE}
CONVERSE_EVENTS = [
    *({"contentBlockIndex": 0, "delta": {"text": text}} for text in ("At ", "noon.")),
    {"usage": CONVERSE_USAGE},
]

PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": QUESTION}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "timetable", "arguments": ARGUMENTS}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": RESULT}]},
]
LANGCHAIN = [
    *MESSAGES[:2],
    {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}},
    MESSAGES[3],
    {"role": "tool", "content": TOOL},
]

GENAI = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "m",
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": SYSTEM}]),
    "gen_ai.input.messages": json.dumps(PARTS),
    "gen_ai.tool.definitions": json.dumps([TOOL]),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": ANSWER}]}]),
    "gen_ai.usage.input_tokens": PROMPT,
    "gen_ai.usage.cache_read.input_tokens": CACHED,
}


def flattened(prefix, value):
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    # Backwards, as nothing promises their order.
    return {k: v for key, item in reversed(list(items)) for k, v in flattened(f"{prefix}.{key}", item).items()}


def with_calls(call):
    return [{**message, "tool_calls": [call]} if "tool_calls" in message else message for message in MESSAGES]


INDEXED = {
    "llm.request.type": "chat",
    "gen_ai.request.model": "m",
    **flattened("gen_ai.prompt", with_calls({"id": "c1", **CALL["function"]})),
    **flattened("llm.request.functions", [{**FUNCTION, "parameters": json.dumps(SCHEMA)}]),
    **flattened("gen_ai.completion", [{"role": "assistant", "content": ANSWER}]),
    "gen_ai.usage.prompt_tokens": PROMPT,
    "gen_ai.usage.cache_read_input_tokens": CACHED,
}
OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.model_name": "m",
    **flattened("llm.input_messages", [{"message": message} for message in with_calls({"tool_call": CALL})]),
    "llm.tools.0.tool.json_schema": json.dumps(TOOL),
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.contents.0.message_content.text": ANSWER,
    "llm.token_count.prompt": str(PROMPT),
    "llm.token_count.prompt_details.cache_read": str(CACHED),
}


def nested(attributes):
    """Each is an id, its parent's, and its attributes. The call is traced twice, inside an agent that sums it."""
    total = {"gen_ai.usage.input_tokens": PROMPT}
    return [("3", "2", attributes), ("1", None, {"gen_ai.operation.name": "invoke_agent", **total}), ("2", "1", total)]


def sdk_dump(spans):
    return [
        {
            "trace_id": "t",
            "span_id": own,
            "parent_span_id": parent,
            "start_time": START * 10**9,
            "attributes": attributes,
        }
        for own, parent, attributes in spans
    ]


def otlp(spans):
    def pairs(attributes):
        return [
            {"key": k, "value": {"intValue" if isinstance(v, int) else "stringValue": str(v)}}
            for k, v in attributes.items()
        ]

    listed = [
        {
            "traceId": "t",
            "spanId": own,
            "parentSpanId": parent,
            "startTimeUnixNano": str(START * 10**9),
            "attributes": pairs(attributes),
        }
        for own, parent, attributes in spans
    ]
    return {"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [{"spans": listed}]}]}


def jaeger(spans):
    listed = [
        {
            "traceID": "t",
            "spanID": own,
            "references": [{"spanID": parent}] if parent else [],
            "startTime": START * 10**6,
            "tags": [{"key": key, "value": value} for key, value in attributes.items()],
        }
        for own, parent, attributes in spans
    ]
    return {"data": [{"traceID": "t", "spans": listed}]}


def generation(**more):
    usage = {"input": PROMPT - CACHED, "input_cache_read": CACHED, "output": 3, "total": PROMPT + 3}
    made = {"id": "g", "traceId": "t", "type": "GENERATION", "startTime": "2026-05-28T20:26:40Z", "model": "m"}
    return (
        made
        | {"input": json.dumps(LANGCHAIN), "output": {"role": "assistant", "content": ANSWER}, "usageDetails": usage}
        | more
    )


def har_entry(url, body, text, status=200, method="POST", **content):
    headers = [{"name": "authorization", "value": SECRET}]
    return {
        "startedDateTime": "2026-05-28T20:26:40Z",
        "request": {"method": method, "url": url, "headers": headers, "postData": {"text": json.dumps(body)}},
        "response": {"status": status, "headers": headers, "content": {"text": text, **content}},
    }


def har(*entries):
    return {"log": {"entries": entries}}


def cassette(url, body, reply):
    request = {"method": "POST", "uri": url, "headers": {"x-api-key": [SECRET]}, "body": json.dumps(body)}
    response = {"status": {"code": 200}, "body": {"string": reply}}
    return yaml.safe_dump({"interactions": [{"request": request, "response": response}], "version": 1})


def server_sent(chunks):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


def aws_stream(events):
    payloads = (json.dumps(event).encode() for event in events)
    return b"".join(struct.pack(">III", len(data) + 16, 0, 0) + data + bytes(4) for data in payloads)


CHAT_URL = "https://example.com/v1/chat/completions"
LITELLM = {"call_type": "acompletion", "startTime": START, "model": "m"}
BEDROCK_LOG = {"schemaType": "ModelInvocationLog", "operation": "Converse", "modelId": "m"}
EXPORTS = {
    "gemini": {"url": GEMINI_URL, "request": GEMINI, "response": GEMINI_CHUNKS},
    "gemini sdk": {
        "model": "m",
        "contents": GEMINI["contents"],
        "config": {"system_instruction": SYSTEM, "tools": [{"function_declarations": [FUNCTION]}]},
        "response": server_sent(GEMINI_CHUNKS),
    },
    "converse": {"url": "https://example.com/model/m/converse", "request": CONVERSE, "response": CONVERSE_REPLY},
    "parts under input": {"model": "m", "instructions": SYSTEM, "input": PARTS, "tools": [TOOL], "response": REPLY},
    "bedrock log": {**BEDROCK_LOG, "input": {"inputBodyJson": CONVERSE}, "output": {"outputBodyJson": CONVERSE_REPLY}},
    "bedrock log of a stream": {
        **BEDROCK_LOG,
        "input": {"inputBodyJson": CONVERSE},
        "output": {
            "outputBodyJson": [{"contentBlockDelta" if "delta" in e else "metadata": e} for e in CONVERSE_EVENTS]
        },
    },
    "litellm": {**LITELLM, "messages": MESSAGES, "model_parameters": {"tools": [TOOL]}, "response": REPLY},
    "litellm page": {"data": [{**LITELLM, "proxy_server_request": OPENAI, "response": REPLY}], "total": 1},
    "litellm spend log": {
        **LITELLM,
        "cache_hit": "None",
        "messages": "{}",
        "proxy_server_request": json.dumps(OPENAI),
        "response": json.dumps({"choices": REPLY["choices"]}),
        "metadata": json.dumps({"usage_object": USAGE}),
    },
    "langfuse": {
        "trace": {"id": "t"},
        "observations": [
            generation(parentObservationId="outer"),
            generation(id="outer", usageDetails={"input": 999}),
            generation(id="chain", type="CHAIN"),
        ],
    },
    "langfuse page": {
        "data": [generation(input=GEMINI, usageDetails={"input": PROMPT, "prompt_details.cache_read": CACHED})]
    },
    "langfuse row": generation(input=repr(MESSAGES), modelParameters={"tools": json.dumps([TOOL])}),
    **{
        f"{envelope.__name__} of {name}": envelope(nested(attributes))
        for envelope in (otlp, jaeger, sdk_dump)
        for name, attributes in {"genai": GENAI, "indexed": INDEXED, "openinference": OPENINFERENCE}.items()
    },
    "har": har(har_entry(CHAT_URL, OPENAI, server_sent(CHUNKS))),
    "har of gemini": har(har_entry(GEMINI_URL, GEMINI, json.dumps(GEMINI_CHUNKS))),
    "har of gzip": har(
        har_entry(
            CHAT_URL, OPENAI, base64.b64encode(gzip.compress(json.dumps(REPLY).encode())).decode(), encoding="base64"
        )
    ),
    "cassette": cassette(CHAT_URL, OPENAI, gzip.compress(json.dumps(REPLY).encode())),
    "cassette of a stream": cassette(
        "https://example.com/model/m/converse-stream", CONVERSE, aws_stream(CONVERSE_EVENTS)
    ),
}
