"""Generated tokens as text, up to the first stop string."""

from engine.text.tokenizer import Tokenizer


class ReplyStream:
    def __init__(self, tokenizer: Tokenizer, stop: tuple[str, ...]) -> None:
        self.stopped = False
        self._decoder = tokenizer.decoder(skip_special_tokens=True)
        self._stop = stop
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is now certain. What may be the start of a stop string is held back."""
        text = self._held + self._decoder.add([token])
        if not self._stop:
            return text
        found = [at for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        return "" if self.stopped else self._held + self._decoder.finish()
