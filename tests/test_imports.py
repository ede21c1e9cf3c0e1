"""What each entry point may load, checked in fresh interpreters."""

import ast
import subprocess
import sys
from pathlib import Path

from inspector.logs.samples import sample_path

ROOT = Path(__file__).parent.parent


def loaded_by(code):
    script = f"{code}\nimport sys; print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(result.stderr.split())


def command(*arguments):
    return f"from inspector.cli.main import main; main({list(arguments)!r}, standalone_mode=False)"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_help_loads_nothing_heavy():
    heavy = {"torch", "transformers", "textual", "tokenizers", "zmq", "rich", "jinja2", "huggingface_hub"}
    assert not loaded_by(command("--help")) & heavy


def test_analyze_loads_neither_torch_nor_textual():
    loaded = loaded_by(command("analyze", str(sample_path("support_bot"))))
    assert "tokenizers" in loaded
    assert not loaded & {"torch", "transformers", "textual"}


def test_the_dashboards_process_never_loads_torch():
    code = "import inspector.tui.lesson_apps, engine.process.parent\n"
    code += "from inspector.logs.encoder import Encoder, TextOptions; Encoder(TextOptions()).load()"
    assert not loaded_by(code) & {"torch", "transformers"}


def test_only_lessons_can_reach_the_broken_caches():
    for path in [*ROOT.glob("engine/**/*.py"), *ROOT.glob("inspector/**/*.py")]:
        if "lessons" not in path.parts and path.stem not in ("demo", "lesson_apps", "lesson", "card"):
            assert "inspector.lessons" not in path.read_text(encoding="utf-8"), path


def test_the_engine_never_imports_the_inspector_and_only_its_model_package_imports_torch():
    for path in [*ROOT.glob("engine/**/*.py"), *ROOT.glob("inspector/**/*.py")]:
        names, place = set(imports(path)), path.relative_to(ROOT).parts
        assert place[0] != "engine" or "inspector" not in names, path
        assert place[:2] == ("engine", "model") or "torch" not in names, path
