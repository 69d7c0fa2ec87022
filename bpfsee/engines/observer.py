"""How a caller follows a running trace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

R = TypeVar("R")


@dataclass
class Observer(Generic[R]):
    started: Callable[[], None] = lambda: None  # the probes are live
    interval: float | None = None  # seconds between updates
    update: Callable[[R], None] = lambda result: None  # gets everything so far
    progress: Callable[[Callable[[], str]], None] = lambda describe: None
    should_stop: Callable[[], bool] = lambda: False
