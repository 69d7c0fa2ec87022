"""Keeps text from a target plain text, on a terminal and on a command line."""

import shlex
from collections.abc import Iterable


def safe(text: str) -> str:
    """Spells out control characters and bytes that aren't UTF-8, so that text stays one line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spell(char) for char in text)


def _spell(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # surrogateescape's stand-in for a byte
        return f"\\x{ord(char) & 0xFF:02x}"
    return char.encode("unicode_escape").decode()


def shell_line(words: Iterable[str]) -> str:
    """A command that is safe to show, and that gives the same words when pasted into bash."""
    return " ".join(shlex.quote(word) if word.isprintable() else _c_quoted(word) for word in words)


def _c_quoted(word: str) -> str:
    spelled = word.encode(errors="surrogateescape").decode("latin-1").encode("unicode_escape")
    return "$'" + spelled.decode().replace("'", "\\'") + "'"
