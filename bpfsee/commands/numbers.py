"""Numbers on the command line."""

from typing import Any

import click


class _Finite(click.FloatRange):
    """A number in a range, with or without its unit."""

    def __init__(self, least: float, most: float, unit: str) -> None:
        super().__init__(least, most)
        self._unit = unit

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if "nan" in str(value).lower():
            self.fail(f"{value!r} is not a number.", param, ctx)
        value = str(value).removesuffix(self._unit)
        return super().convert(value, param, ctx)


SECONDS = _Finite(0.01, 10**8, "s")
PERCENT = _Finite(0, 10**6, "%")
