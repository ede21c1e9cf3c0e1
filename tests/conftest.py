import os

# Before torch loads, here and in child processes: more threads are no faster on tiny models.
os.environ["OMP_NUM_THREADS"] = "1"

import gc
from pathlib import Path

import pytest
from hypothesis import settings

from engine.defaults import DEFAULT_MODEL
from engine.text.store import load_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Saved tokenizers go to a fresh folder, never the user's."""
    os.environ["PREFIX_INSPECT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def usual_garbage_collection():
    """A command all but turns the collector off for its own short life. Here it shares a process with other tests."""
    threshold = gc.get_threshold()
    yield
    gc.set_threshold(*threshold)


@pytest.fixture(scope="module")
def frees_models():
    """The default model takes 700 MB, and is garbage that the collector is in no hurry to find."""
    yield
    gc.collect()


@pytest.fixture(scope="session")
def tokenizer(own_cache):
    return load_tokenizer(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def reference_tokenizer():
    from transformers import AutoTokenizer

    from engine.hub import fetch_text_files

    return AutoTokenizer.from_pretrained(fetch_text_files(DEFAULT_MODEL))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, reference_tokenizer):
    """A folder with a small random Llama and the default model's tokenizer."""
    from tests.models import save_tiny

    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_tiny("llama", folder, vocab_size=len(reference_tokenizer), max_position_embeddings=512)
    reference_tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def window_model(tmp_path_factory, reference_tokenizer):
    """The same, with a window layer and a full one."""
    from tests.models import save_tiny

    folder = tmp_path_factory.mktemp("models") / "window"
    save_tiny("qwen3", folder, vocab_size=len(reference_tokenizer), max_position_embeddings=512)
    reference_tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def rig():
    from tests.servers import Rig

    made = Rig()
    yield made
    made.context.destroy(linger=0)


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("PREFIX_INSPECT_DATA")
    if not folder:
        pytest.skip("needs other people's logs: set PREFIX_INSPECT_DATA to their folder")
    return Path(folder)
