"""What `bpfsee heap` is asked for."""

from dataclasses import dataclass

from bpfsee.analysis.limits import MAX_PAUSE_SECONDS


@dataclass(frozen=True, kw_only=True)
class HeapOptions:
    contents: bool = False  # Show how a few blocks of each group begin. That can be a secret.
    max_pause: float = MAX_PAUSE_SECONDS
