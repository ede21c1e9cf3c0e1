import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "engine_speed.py"


def test_the_gpu_script_runs_on_a_cpu_with_no_network_and_finds_the_logits_right(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = ["--shape", "tiny", "--dtype", "float32", "--dtype", "bfloat16", "--rounds", "1"]
    result = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("decoding 8 that share")) == (0, 2), result.stderr
