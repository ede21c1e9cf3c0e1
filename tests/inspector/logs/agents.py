"""Small sessions, as each coding agent writes them. Every call reads 2,000 tokens, and writes 500 where it can."""

import json

from tests.inspector.logs.exports import CALL, MESSAGES, REPLY, START

MODEL, FOLDER, MS = "claude-sonnet-4-5", "/src/ferry", START * 1000


def pi():
    def entry(number, parent, kind, **more):
        return {"type": kind, "id": f"e{number}", "parentId": f"e{parent}", "timestamp": START + number, **more}

    def reply(number, parent, **more):
        usage = {"input": 3, "output": 9, "cacheRead": 2000, "cacheWrite": 500, "cacheWrite1h": 500}
        message = {"role": "assistant", "model": MODEL, "usage": usage, "timestamp": MS + 1000 * number}
        return entry(number, parent, "message", message=message | more)

    return [
        {"type": "session", "version": 3, "id": "s", "timestamp": START, "cwd": FOLDER},
        entry(1, 0, "thinking_level_change", thinkingLevel="low"),
        reply(2, 1),
        reply(3, 2, usage={"input": 0, "cacheRead": 0, "cacheWrite": 0}, stopReason="aborted"),
        reply(4, 3),
        entry(5, 4, "thinking_level_change", thinkingLevel="high"),
        reply(6, 5),
        entry(7, 6, "compaction", summary="So far."),
        reply(8, 7),
        reply(9, 6),
    ]


def opencode_message(number, agent="build", **more):
    tokens = {"input": 3, "output": 9, "reasoning": 0, "cache": {"read": 2000, "write": 500}}
    time = {"created": MS + 1000 * number}
    return {"role": "assistant", "agent": agent, "modelID": MODEL, "tokens": tokens, "time": time, **more}


def opencode():
    messages = [
        {"role": "user"},
        opencode_message(1),
        opencode_message(2, "plan"),
        opencode_message(3, "compaction", summary=True),
        opencode_message(4, "plan"),
        opencode_message(5, tokens={}),
    ]
    return [{"info": {"id": "ses_1", "directory": FOLDER}, "messages": [{"info": one} for one in messages]}]


def gemini_cli(**header):
    def reply(number, **more):
        tokens = {"input": 2503, "cached": 2000, "output": 9}
        message = {"id": f"g{number}", "timestamp": START + number, "type": "gemini", "model": "gemini-2.5-pro"}
        return message | {"tokens": tokens, **more}

    return [
        {"sessionId": "s", "projectHash": "9126", **header},
        {"id": "u", "timestamp": START, "type": "user", "content": [{"text": "When is the next boat?"}]},
        reply(1, tokens=None),
        reply(1),
        reply(1, toolCalls=[]),
        {"$set": {"lastUpdated": START}},
        {"$rewindTo": "u"},
        reply(2),
        {"$set": {"messages": [{"id": "summary", "type": "user"}]}},
        reply(3),
    ]


def cline():
    def started(number, mode="act", counts=None, **more):
        text = counts or {"tokensIn": 3, "tokensOut": 9, "cacheReads": 2000, "cacheWrites": 500}
        text["request"] = f"Go on.\n# Current Working Directory ({FOLDER}) Files\na.py"
        event = {"ts": MS + 1000 * number, "type": "say", "say": "api_req_started", "text": json.dumps(text)}
        return event | {"modelInfo": {"modelId": MODEL, "mode": mode}, **more}

    events = [
        {"ts": MS, "type": "say", "say": "task", "text": "Go on."},
        started(1),
        {"ts": MS + 1500, "type": "ask", "ask": "tool", "text": "{}"},
        started(2, counts={"cancelReason": "user_cancelled"}),
        started(3, "plan"),
        started(4, "plan", conversationHistoryDeletedRange=[2, 5]),
    ]
    return [events]


def atif():
    metrics = {"prompt_tokens": 2503, "cached_tokens": 2000, "extra": {"cache_creation_input_tokens": 500}}

    def step(number, **more):
        return {"source": "agent", "timestamp": START + number, "metrics": metrics, **more}

    summary = {"source": "system", "extra": {"context_management": {"type": "compaction"}}}
    steps = [step(0, is_copied_context=True), step(1), summary, step(2)]
    trajectory = {"schema_version": "ATIF-v1.7", "session_id": "s", "agent": {"model_name": MODEL}, "steps": steps}
    return [trajectory | {"subagent_trajectories": [trajectory | {"steps": [step(3)]}]}]


def mini_swe_agent():
    reply = {"role": "assistant", "content": None, "tool_calls": [CALL], "extra": {"response": REPLY}}
    messages = [*MESSAGES[:2], reply, MESSAGES[3], reply, MESSAGES[3], {"role": "exit", "content": ""}]
    return [{"trajectory_format": "mini-swe-agent-1.1", "info": {}, "messages": messages}]


def claude_trace():
    usage = {"input_tokens": 3, "cache_read_input_tokens": 2000, "cache_creation_input_tokens": 500}
    start = {"type": "message_start", "message": {"type": "message", "role": "assistant", "usage": usage}}
    body = {"model": MODEL, "max_tokens": 9, "messages": MESSAGES[1:2]}
    request = {"timestamp": START, "method": "POST", "url": "https://api.anthropic.com/v1/messages", "body": body}
    response = {"timestamp": START + 2, "status_code": 200, "body_raw": f"event: x\ndata: {json.dumps(start)}\n\n"}
    return [{"request": request, "response": one, "logged_at": START} for one in (response, None)]


SESSIONS = (pi, opencode, gemini_cli, cline, atif, mini_swe_agent, claude_trace)
