"""First-token time of a hit against a miss on a 500-token shared prefix, through `analyze --engine`.

Further arguments go to that command, as in `first_token.py --device cuda`.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX_TOKENS = 500
NEW_TOKENS = 12
PREFIXES = 7
TARGET = 5


def main() -> int:
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(100, 30_000) for _ in range(count)]

    # Each prefix twice in a row, so that misses and hits meet the same machine load.
    prefixes = [tokens(PREFIX_TOKENS) for _ in range(PREFIXES)]
    prompts = [prefix + tokens(NEW_TOKENS) for prefix in prefixes for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        log.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
        command = [sys.executable, "-m", "inspector", "analyze", str(log), "--engine", "--json", *sys.argv[1:]]
        report = json.loads(subprocess.check_output(command))
    engine = report["engine"]
    miss, hit = engine["median_miss_ttft_ms"], engine["median_hit_ttft_ms"]
    print(f"{report['model']} on {engine['device']} in {engine['dtype']}, medians of {PREFIXES}")
    print(f"miss {miss:,.0f} ms, hit {hit:,.0f} ms: {miss / hit:.1f} times sooner (target: {TARGET})")
    return int(miss / hit < TARGET)


if __name__ == "__main__":
    sys.exit(main())
