"""The bundled logs."""

from pathlib import Path

from engine.errors import UserError

# Before a sample's name, in place of a file's.
SAMPLE = "sample:"


def samples() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # Inside the package in a wheel, beside it in a checkout.
    in_wheel = package / "sample_prompts"
    folder = in_wheel if in_wheel.is_dir() else package.parent / "sample_prompts"
    return {path.name.partition(".")[0]: path for path in sorted(folder.glob("*.jsonl*"))}


def sample_path(name: str) -> Path:
    known = samples()
    if name not in known:
        raise UserError(f"There is no sample '{name}'. Choose from {', '.join(SAMPLE + other for other in known)}.")
    return known[name]


def path_of(file: str) -> Path:
    """Of a file or a sample, as the user names it."""
    is_sample = file.startswith(SAMPLE) and not Path(file).exists()
    return sample_path(file.removeprefix(SAMPLE)) if is_sample else Path(file)
