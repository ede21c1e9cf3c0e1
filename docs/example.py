"""The Python API's three uses. The tests run this file."""

from engine import LLM, PrefixCache
from inspector import analyze

# Analyze a log.
report = analyze("sample:clock_first")
print(f"hit rate {report.hit_rate:.0%}")
for finding in report.findings:
    print(f"{finding.kind} at {finding.where}; after the fix {finding.hit_rate_after_fix:.0%}")

# Drive the pool.
cache = PrefixCache(block_size=4, num_blocks=8)
system = [1, 2, 3, 4, 5, 6, 7, 8]
with cache.acquire([*system, 20]), cache.acquire([*system, 30]) as second:
    print(f"cached {second.cached_tokens}, refcounts {cache.refcounts()}")
print(f"eviction order {cache.eviction_order()}")

# Run the engine.
llm = LLM()
rules = {"role": "system", "content": "You are a geography tutor. Answer in one short sentence, and add nothing else."}
for country in ("France", "Japan"):
    reply = llm.generate([rules, {"role": "user", "content": f"What is the capital of {country}?"}], max_tokens=12)
    print(f"{reply.cached_tokens} of {reply.prompt_tokens} cached, first token in {reply.ttft_ms:.0f} ms: {reply.text}")
