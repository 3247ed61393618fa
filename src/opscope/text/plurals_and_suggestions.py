"""Helpers for messages: word sets, pluralization and spelling suggestions."""

import difflib
from collections.abc import Iterable


def parse_word_set(text: str) -> frozenset[str]:
    """Return the set of whitespace-separated words in `text`."""
    return frozenset(text.split())


def pluralize_noun(count: int, singular: str, plural: str | None = None) -> str:
    """Return `singular` if `count` is 1, and otherwise `plural`, which defaults to `singular` plus "s"."""
    return singular if count == 1 else plural or f"{singular}s"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by the matching noun form, such as "1,024 operators"."""
    return f"{count:,} {pluralize_noun(count, singular, plural)}"


def format_suggestions(word: str, candidates: Iterable[str], cutoff: float = 0.4) -> str:
    """Return a sentence that lists the `candidates` closest to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word, sorted(candidates), n=4, cutoff=cutoff)
    return f" Nearest: {', '.join(matches)}." if matches else ""
