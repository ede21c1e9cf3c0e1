"""Healthy logs of every format, for `tests.fuzz` to damage."""

import gzip
import json
from functools import cache

from inspector.logs.samples import samples
from tests.harness import DATA, read_lines
from tests.inspector.logs import agents, exports
from tests.inspector.logs.exports import CALL, CHAT_URL, EXPORTS, MESSAGES, OPENAI, REPLY, START, TOOL, USAGE
from tests.inspector.test_usage import STEPS, claude_code, rollout
from tests.traffic import Writer, assistant, chat, system, user

TEXT = Writer().text(8)
MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
IMAGE = {"type": "image_url", "image_url": {"url": "x"}}
CLAUDE_TOOL = {"name": "f", "description": "d", "input_schema": {"type": "object"}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": TEXT}]}
CLAUDE_USAGE = {"input_tokens": 9, "cache_read_input_tokens": 2000, "cache_creation_input_tokens": 50}
CLAUDE_CHUNKS = [
    {"type": "message_start", "message": {"type": "message", "role": "assistant", "usage": CLAUDE_USAGE}},
    {"type": "content_block_start", "index": 0, "content_block": USE},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 3}},
]
ITEMS = [
    {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "web_search_call"},
]
RESPONSE = {
    "id": "resp_1",
    "output": ITEMS,
    "usage": {"input_tokens": 99, "input_tokens_details": {"cached_tokens": 0}},
}
VERCEL = [
    user([{"type": "text", "text": "a"}, {"type": "blob", "content": "x"}]),
    assistant([{"type": "reasoning", "text": "a"}, {"type": "tool-call", "toolName": "f", "input": {}}]),
    {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "1", "output": {"value": "b"}}]},
]
SPAN_EVENTS = [
    {"name": "gen_ai.user.message", "attributes": [{"key": "content", "value": {"stringValue": TEXT}}]},
    {
        "name": "gen_ai.client.inference.operation.details",
        "attributes": [
            {"key": "stop", "value": {"arrayValue": {"values": [{"stringValue": "a"}]}}},
            {"key": "more", "value": {"kvlistValue": {"values": [{"key": "a", "value": {"intValue": "1"}}]}}},
        ],
    },
]

# Each is one record of a log.
RECORDS = [
    {"prompt": TEXT, "output": "a", "cache_salt": "s", "user": "u", "lora_name": "l", "release": "1"},
    {"prompt": ["a", TEXT], "extra_key": ["a", "b"], "id_slot": 1, "cache_prompt": False},
    {"prompt_token_ids": list(range(40)), "output_token_ids": [1, 2], "duration_ms": 2500, "ttft_ms": 20},
    {"hash_ids": [1, 2, 3], "input_length": 1400, "output_length": 9, "timestamp": 5},
    {"instruction": TEXT, "input": "a", "system": "b"},
    {"input": TEXT, "output": "a", "session_id": "s"},
    {"turns": [TEXT, "b"]},
    {"event": {"payload": json.dumps(OPENAI)}},
    {"custom_id": "1", "url": "/v1/chat/completions", "body": chat(system(TEXT), user([IMAGE]), max_tokens=3)},
    chat(*MESSAGES, assistant("a"), reasoning_effort="low", chat_template_kwargs={"a": 1}),
    chat(*VERCEL, model_parameters={"tools": [TOOL]}),
    chat(
        {"lc": 1, "id": ["HumanMessage"], "kwargs": {"content": TEXT}}, {"type": "ai", "data": {"tool_calls": [CALL]}}
    ),
    chat(user(TEXT), assistant([USE]), user([RESULT]), system=[{"type": "text", "text": TEXT}], tools=[CLAUDE_TOOL]),
    chat(
        user([{"type": "text", "text": TEXT, **MARK}]),
        assistant([{"type": "thinking", "thinking": "a"}, USE | MARK]),
        user([RESULT | MARK]),
        system([{"type": "tool_addition", "tool": {"definition": CLAUDE_TOOL}}]),
        model="claude-sonnet-4-5",
        system=[{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": TEXT, **MARK}],
        tools=[CLAUDE_TOOL | MARK, {"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "disabled"},
        response=CLAUDE_CHUNKS,
    ),
    {
        "model": "gpt-5",
        "instructions": TEXT,
        "input": [user("a"), *ITEMS, {"type": "function_call_output", "output": "b"}],
        "reasoning": {"effort": "low"},
        "prompt_cache_key": "k",
        "response": [{"type": "response.completed", "response": RESPONSE}],
    },
    {"model": "m", "input": "a", "previous_response_id": "resp_1", "response": RESPONSE},
    {
        "request": chat(system(TEXT * 9), user("a"), model="deepseek-chat"),
        "response": {**REPLY, "usage": {"prompt_tokens": 900, "prompt_cache_hit_tokens": 128}},
    },
    {
        "request": chat(user(TEXT)),
        "response": [{"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, **CALL}]}}], "usage": USAGE}],
    },
    {
        "conversations": [
            {"from": "human", "value": TEXT},
            {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
        ],
        "tools": json.dumps([CLAUDE_TOOL]),
    },
    {"model": "m", "prompt": TEXT, "images": ["x"], "think": True, "context": [1], "prompt_eval_count": 9},
    {"model": "claude-sonnet-4-5", "usage": CLAUDE_USAGE | {"cache_creation": {"ephemeral_1h_input_tokens": 50}}},
    {"model": "gpt-4o", "prompt_tokens": 3000, "cached_tokens": 1024, "session_id": "s"},
    {"spanId": "1", "attributes": {"llm": {"model_name": "m"}}, "events": SPAN_EVENTS, "duration": 5000},
    {
        "history": [*MESSAGES, assistant("a")],
        "trajectory": [{"query": MESSAGES[:2], "messages": MESSAGES}],
        "info": {"model_stats": {"tokens_sent": 77, "api_calls": 2}},
        "replay_config": json.dumps({"agent": {"history_processors": [{"type": "last_n_observations"}]}}),
    },
    {
        "block_size": 64,
        "requests": [
            {"t": 0, "in": 133, "out": 9, "hash_ids": [1, 2], "api_time": 2},
            {"t": 1, "type": "subagent", "agent_id": "a", "requests": [{"t": 0, "in": 70, "hash_ids": [1]}]},
        ],
    },
    {
        "interactions": [
            {
                "request": {"uri": CHAT_URL, "body": json.dumps(OPENAI)},
                "response": {"status": {"code": 200}, "body": {"string": exports.server_sent(exports.CHUNKS)}},
            }
        ]
    },
]
SERVERS = [
    {"cache": "vllm", "block_size": 16, "num_blocks": 40},
    {"cache": "llama.cpp", "slots": 2, "ctx_size": 512, "template_text": "{{ messages | tojson }}"},
]


@cache
def logs():
    """Each is a list of records."""
    files = [*samples().values(), DATA / "vllm_exchanges.jsonl", *sorted(DATA.glob("servers/*.jsonl.gz"))]
    logged = [read_lines(path)[-4:] for path in files]
    for name, server in zip(("vllm_clients4", "llamacpp_options"), SERVERS, strict=True):
        lines = read_lines(DATA / "live" / f"{name}.exchanges.jsonl.gz")[:5]
        proxied = [{**line, "index": at, "cache_cleared": at == 3, "server": server} for at, line in enumerate(lines)]
        logged += [lines, proxied, proxied]
    made = [*RECORDS, *(json.loads(json.dumps(one)) for one in EXPORTS.values() if not isinstance(one, str))]
    timed = [
        [{"timestamp": START + at**6, **one} for at in (1, 0, 3)] if isinstance(one, dict) else one for one in made
    ]
    logged += [session() for session in agents.SESSIONS]
    return [*logged, *timed, claude_code(*STEPS[:4]), claude_code(*STEPS[5:]), rollout((50, 0), "compacted", (60, 32))]


@cache
def texts():
    """The logs that are no JSON records."""
    servers = (gzip.decompress(log.read_bytes()).decode() for log in sorted(DATA.glob("servers/*.log.gz")))
    vllm = "INFO 01-02 03:04:05 logger.py:37] "
    return [
        'title\n\nprompt;timestamp;cache_salt\n"a ""b""\nc";2026-01-01;x\nd;5;\n',
        "date,model,prompt_tokens,cached_tokens\n46024.5,gpt-4o,3000,1024\n46024.25,gpt-4o,3000,0\n",
        "one prompt\nand another\n",
        f"{vllm}Received request a-1: prompt: 'a\\n\"b', params: SamplingParams(n=1, max_tokens=4), "
        "prompt_token_ids: [1, 2, 3], lora_request: None, prompt_adapter_request: None.\n"
        f"{vllm}Generated response a-1: output: 'c', output_token_ids: [4], finish_reason: stop\n" * 3,
        f"{vllm}Request a JSON body: {json.dumps(OPENAI)}\n"
        f"{vllm}Request mine details: prompt: 'a', prompt_token_ids: [1].\n{vllm}Received request mine: params\n",
        "Finish: obj=GenerateReqInput(rid=['a', 'b'], input_ids=[[1, 2], [3]]), out=[{'output_ids': [1]}]\n",
        *(one for one in EXPORTS.values() if isinstance(one, str)),
        *("".join(text.splitlines(True)[:8]) for text in servers),
    ]


# A model's config.json, for each way in which its layers are told.
_SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = [
    {"model_type": "llama", **_SIZES, "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}},
    {"model_type": "gpt_oss", **_SIZES, "sliding_window": 32, "architectures": ["GptOssForCausalLM"]},
    {"model_type": "qwen3_5", "text_config": {**_SIZES, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}},
    {"model_type": "deepseek_v3", **_SIZES, "kv_lora_rank": 16, "qk_rope_head_dim": 8},
    {"model_type": "new", **_SIZES, "sliding_window": 32, "sliding_window_pattern": 2, "max_position_embeddings": 999},
    {"model_type": "new", **_SIZES, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 32},
    {
        "model_type": "new",
        **_SIZES,
        "hybrid_override_pattern": "M*-M",
        **dict.fromkeys(("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"), 4),
    },
]
