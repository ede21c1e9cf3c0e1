"""The names that `--format` takes, and what a report calls each. It imports no reader, so `--help` is quick."""

# Kinds of file.
FILE_FORMATS = {
    "text": "text, one prompt a line",
    "csv": "a CSV table",
    "vllm-log": "a vLLM server log",
    "sglang-log": "an SGLang request log",
}
# Where a tracer, a gateway or an agent puts its calls.
ENVELOPES = {
    "langfuse": "a Langfuse export",
    "otel": "OpenTelemetry spans",
    "litellm": "a LiteLLM log",
    "claude-code": "a Claude Code session",
    "codex": "a Codex rollout",
    "pi": "a pi session",
    "opencode": "opencode's sessions",
    "gemini-cli": "a Gemini CLI session",
    "cline": "a Cline task",
    "claude-trace": "a claude-trace log",
    "mini-swe-agent": "a mini-swe-agent trajectory",
    "atif": "an ATIF trajectory",
    "bedrock-log": "a Bedrock invocation log",
    "har": "an HTTP archive",
    "vcr": "a VCR cassette",
    "swe-agent": "a SWE-agent trajectory",
    "kv-cache-tester": "a kv-cache-tester trace",
}
# Dialects of one provider. They keep their name inside a pair or a batch line.
OWN_APIS = {"gemini": "Gemini requests", "converse": "Bedrock Converse requests", "ollama": "Ollama requests"}

TITLES = {
    "plain": "plain prompts",
    "openai": "OpenAI chat requests",
    "batch": "batch requests",
    "pair": "request and response pairs",
    "responses": "OpenAI Responses requests",
    "anthropic": "Anthropic Messages requests",
    "transcript": "transcripts, a request for each assistant turn",
    "questions": "a question set",
    "agent-trace": "a flat agent trace",
    "hash-trace": "a hash trace",
    "usage": "usage without prompts",
    **OWN_APIS,
    **FILE_FORMATS,
    **ENVELOPES,
}
