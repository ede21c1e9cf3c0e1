"""Agent conversations to plant faults in, and their logs in each API."""

import json
from copy import deepcopy

from tests.traffic import Writer, assistant, system, user

RULES = Writer(1).text(14, "\n")
TOOLS = Writer(3).tools(3)
# It prints all that a client can change.
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}
{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}
{%- if loop.first and tools %}{{ tools | tojson }}{% endif %}
{%- for c in m.tool_calls or [] %}<call {{ c.id }}>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""


def steps(w, talks=3, questions=3, calls=2, parallel=1):
    """Each request as (conversation, step, messages, reply), the conversations interleaved."""
    scripts = [list(_script(w, questions, calls, parallel)) for _ in range(talks)]
    for step, turns in enumerate(zip(*scripts, strict=True)):
        for talk, (messages, reply) in enumerate(turns):
            yield talk, step, deepcopy(messages), deepcopy(reply)


def _script(w, questions, calls, parallel):
    messages = [system(RULES)]
    for _ in range(questions):
        messages.append(user(w.question()))
        for _ in range(calls):
            made = [_call(w) for _ in range(parallel)]
            yield list(messages), (reply := {**assistant(w.sentence()), "tool_calls": made, "reasoning": w.text(2)})
            results = [json.dumps({"state": "ok", "body": w.text(7), "code": 7}) for _ in made]
            messages += [reply, *map(_result, made, results)]
        yield list(messages), (reply := {**assistant(w.text(6)), "reasoning": w.text(2)})
        messages.append(reply)


def _call(w):
    function = {"name": "tool_0", "arguments": json.dumps({"query": w.words(2), "body": w.text(4)})}
    return {"id": f"c{w.rng.randrange(10**8)}", "type": "function", "function": function}


def _result(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def last_question(messages):
    return max(at for at, message in enumerate(messages) if message["role"] == "user")


def openai(messages, tools, reply):
    body = {"messages": messages, "tools": tools}
    return {"request": body, "response": {"choices": [{"message": reply}]}} if reply else body


def anthropic(messages, tools, reply):
    def blocks(m):
        if m["role"] == "tool":
            return [{"type": "tool_result", "tool_use_id": m["tool_call_id"], "content": m["content"]}]
        calls = [(call["id"], call["function"]) for call in m.get("tool_calls", ())]
        return [
            *([{"type": "thinking", "thinking": m["reasoning"]}] if m.get("reasoning") else []),
            {"type": "text", "text": m["content"]},
            *({"type": "tool_use", "id": i, "name": f["name"], "input": json.loads(f["arguments"])} for i, f in calls),
        ]

    top = messages[0]["role"] == "system"
    turns = [{"role": "user" if m["role"] == "tool" else m["role"], "content": blocks(m)} for m in messages[top:]]
    listed = [{**tool["function"], "input_schema": tool["function"]["parameters"]} for tool in tools]
    body = {"system": messages[0]["content"] if top else "", "messages": turns, "tools": listed, "max_tokens": 9}
    answer = reply and {"type": "message", "role": "assistant", "content": blocks(reply)}
    return {"request": body, "response": answer} if reply else body


def responses(messages, tools, reply):
    def items(m):
        if m["role"] == "tool":
            return [{"type": "function_call_output", "call_id": m["tool_call_id"], "output": m["content"]}]
        return [
            *([{"type": "reasoning", "content": [{"text": m["reasoning"]}]}] if m.get("reasoning") else []),
            {"type": "message", "role": m["role"], "content": m["content"]},
            *({"type": "function_call", "call_id": c["id"], **c["function"]} for c in m.get("tool_calls", ())),
        ]

    listed = [{"type": "function", **tool["function"]} for tool in tools]
    body = {"input": [item for m in messages for item in items(m)], "tools": listed}
    return {"request": body, "response": {"object": "response", "output": items(reply)}} if reply else body


APIS = {"openai": openai, "anthropic": anthropic, "responses": responses}
