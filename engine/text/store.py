"""Loads a tokenizer, which is resolved once and then saved."""

from engine.saved import Saved, saved_answer
from engine.text.tokenizer import Tokenizer, TokenizerSpec


class SavedTokenizer(Saved, frozen=True):
    spec: TokenizerSpec


def load_tokenizer(model: str) -> Tokenizer:
    """The one loader: the engine, the dashboard and `analyze` all get their ids from it.

    `model` is a hub name, a folder, or a tokenizer file.
    """
    return Tokenizer(model, saved_answer("engine.text.resolve", model, SavedTokenizer, "tokenizers").spec)
