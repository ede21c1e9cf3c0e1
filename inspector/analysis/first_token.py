"""Which first-token times count as a hit's."""

HIT_DEFINITION = "a hit has at least half of its prompt cached"


def is_hit(cached_tokens: int, prompt_tokens: int) -> bool:
    """Nearly every chat matches its template's header, so one cached block does not make a hit."""
    return 2 * cached_tokens >= prompt_tokens
