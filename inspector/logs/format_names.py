"""The names that `--format` takes, and what a report calls each. Apart from the readers, for a quick `--help`."""

# These are kinds of file. The rest are kinds of JSON record.
FILE_FORMATS = ("text", "csv", "vllm-log")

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
    "text": "text, one prompt a line",
    "csv": "a CSV table",
    "vllm-log": "a vLLM server log",
}
