import runpy
from pathlib import Path

from click.testing import CliRunner

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "engine_speed.py"


def test_the_gpu_script_runs_on_a_cpu_and_finds_the_logits_right():
    options = ["--device", "cpu", "--shape", "tiny", "--dtype", "bfloat16", "--rounds", "1", "--no-continuous"]
    result = CliRunner().invoke(runpy.run_path(str(SCRIPT))["main"], options, catch_exceptions=False)
    assert "passed: the logits are stock's" in result.output
    assert "planning a step of 64" in result.output
