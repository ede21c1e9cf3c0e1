"""The light install, made by the documented command and used as a CI gate uses it."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest

from engine.defaults import VERSION
from engine.optional import REQUIREMENTS
from tests.harness import report

ROOT = Path(__file__).parents[1]
HEAVY = ("torch", "functorch", "transformers", "pyarrow", "distributed", "dask", "safetensors")
LEFT_OUT = (*HEAVY, "prefix_inspect", "_editable", "_prefix_inspect", "engine", "inspector")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs a program of a new environment. It borrows our other packages, which would take a minute to install."""
    folder = tmp_path_factory.mktemp("without-torch")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(LEFT_OUT):
            (packages / entry.name).symlink_to(entry)
    env = {**os.environ, "PREFIX_INSPECT_CACHE": str(folder / "cache"), "PYTHONPATH": ""}

    def run(program, *arguments):
        return subprocess.run(
            [folder / "bin" / program, *arguments], capture_output=True, text=True, cwd=folder, env=env
        )

    result = run("python", "-m", "pip", "install", "--no-compile", ROOT / "without-torch")
    assert result.returncode == 0, result.stderr
    assert not [entry for entry in packages.iterdir() if entry.name.startswith(HEAVY)]
    [run.distribution] = distributions(name="prefix-inspect-light", path=[str(packages)])
    return run


def test_analyze_gives_the_same_report_and_gates_on_it(installed):
    arguments = ["sample:clock_first", "--cache-memory", "1GiB"]
    result = installed("prefix-inspect", "analyze", *arguments, "--json", "--fail-under", "50%")
    assert (result.returncode, json.loads(result.stdout)) == (1, report(*arguments))
    assert "torch" not in result.stderr.lower()


@pytest.mark.parametrize(
    "command", ["", "watch sample:tenants", "demo --plain", "serve", "analyze sample:tenants --engine"]
)
def test_a_command_that_runs_a_model_says_what_to_install(installed, command):
    result = installed("prefix-inspect", *command.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "Run `pip install 'torch>=2.11' 'transformers>=5.17,<6'`" in result.stderr


def test_the_api_says_so_too_and_keeps_its_cache(installed):
    result = installed("python", "-c", "import engine; engine.PrefixCache(); engine.LLM()")
    assert "UserError: Running a model needs torch" in result.stderr


def test_it_has_the_version_and_the_entry_points_of_the_full_project(installed):
    points = {(point.group, point.name): point.value for point in installed.distribution.entry_points}
    groups = {"console_scripts": PROJECT["scripts"], **PROJECT["entry-points"]}
    assert points == {(group, name): value for group, named in groups.items() for name, value in named.items()}
    assert installed.distribution.version == VERSION
    assert installed("prefix-inspect", "--version").stdout.split()[-1] == VERSION


def test_other_features_say_what_to_install(installed, tmp_path):
    (tmp_path / "log").write_bytes(b"PAR1\x15")
    (tmp_path / "vocab.txt").touch()
    for arguments, module in [
        ([tmp_path / "log"], "pyarrow"),
        (["sample:tenants", "--tokenizer", tmp_path], "transformers"),
        (["sample:tenants", "--cluster", "tcp://127.0.0.1:1"], "distributed"),
    ]:
        result = installed("prefix-inspect", "analyze", *arguments)
        assert (result.returncode, f"Run `pip install '{REQUIREMENTS[module]}'`" in result.stderr) == (2, True)
    assert set(REQUIREMENTS.values()) <= {*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cluster"]}
