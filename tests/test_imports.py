"""What each entry point may load, checked in fresh interpreters."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from inspector.logs.samples import sample_path

ROOT = Path(__file__).parent.parent


def loaded_by(code):
    script = f"{code}\nimport sys; print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(result.stderr.split())


def command(*arguments):
    return f"from inspector.cli.main import main; main({list(arguments)!r}, standalone_mode=False)"


def sources():
    paths = [*ROOT.glob("engine/**/*.py"), *ROOT.glob("inspector/**/*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


def imports(path):
    """Also those inside functions, and those for types alone."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


# Each may import only from itself and from those before it.
LAYERS = """
engine.errors engine.optional engine.defaults engine.config engine.helper engine.hub engine.saved
engine.cache.keys engine.events engine.timing
engine.commands engine.codec engine.sequence engine.cache engine.kv_shape engine.kv_config engine.text engine.scheduler
engine.generation engine.core engine.model engine.process engine.prefix_cache engine.llm engine
inspector.runtime inspector.logs inspector.prompts inspector.diagnosis inspector.predict inspector.patching
inspector.config inspector.analysis inspector.view inspector.sources inspector.report
inspector.server inspector.lessons inspector.tui inspector.cli inspector.api inspector.capturing
inspector.pytest_plugin inspector
""".split()  # noqa: SIM905


def layer(name):
    return LAYERS.index(max((own for own in LAYERS if f"{name}.".startswith(f"{own}.")), key=len))


def test_help_loads_nothing_heavy():
    heavy = {"torch", "transformers", "textual", "tokenizers", "zmq", "rich", "jinja2", "huggingface_hub", "msgspec"}
    assert not loaded_by(command("--help")) & heavy


def test_analyze_loads_neither_torch_nor_textual():
    loaded = loaded_by(command("analyze", str(sample_path("support_bot"))))
    assert "tokenizers" in loaded
    assert not loaded & {
        "torch",
        "transformers",
        "textual",
        "pyarrow",
        "yaml",
        "genai_prices",
        "backports.zstd",
        "multiprocessing",
        "distributed",
    }


def test_a_hosted_log_needs_no_model_files():
    records = [{"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}]
    loaded = loaded_by(f"import inspector; assert inspector.analyze({records}).json['tokenizer'] == 'built-in'")
    assert not loaded & {"transformers", "huggingface_hub", "engine.text.store"}


def test_the_dashboards_process_never_loads_torch():
    code = "import inspector.tui.lesson_apps, engine.process.parent\n"
    code += "from inspector.prompts.encoder import Encoder, TextOptions; Encoder(TextOptions()).load()"
    assert not loaded_by(code) & {"torch", "transformers"}


def test_only_lessons_can_reach_the_broken_caches():
    for path in sources().values():
        if "lessons" not in path.parts and path.stem not in (
            "demo",
            "completion",
            "lesson_apps",
            "lesson",
            "lesson_slides",
        ):
            assert "inspector.lessons" not in path.read_text(encoding="utf-8"), path


def test_imports_run_one_way():
    for module, path in sources().items():
        ours = [name for name in imports(path) if name.startswith(("engine.", "inspector."))]
        assert [name for name in ours if layer(name) > layer(module)] == [], module


def test_only_the_model_package_imports_torch_and_nothing_from_outside_is_unpickled():
    for module, path in sources().items():
        packages = {name.partition(".")[0] for name in imports(path)}
        assert module.startswith("engine.model") or "torch" not in packages, module
        # These two open only what this program has just made, itself or on its workers.
        is_own_data = module in ("inspector.runtime.packing", "inspector.runtime.worker_process")
        assert is_own_data or not packages & {"pickle", "shelve", "multiprocessing"}, module


def test_the_dependencies_are_what_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["cluster"]
    imported = {name.partition(".")[0] for path in sources().values() for name in imports(path)}
    imported -= {*sys.stdlib_module_names, "engine", "inspector", "pytest", "botocore"}
    modules = {"pyzmq": "zmq", "pyyaml": "yaml", "backports-zstd": "backports"}
    names = (re.split(r"[<>=\[]", line)[0] for line in listed)
    assert {modules.get(name, name.replace("-", "_")) for name in names} == imported - {"compression"}
