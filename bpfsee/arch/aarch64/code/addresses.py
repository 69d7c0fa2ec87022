"""The addresses that a function makes. `adrp` gives a page, and a later instruction the rest."""

import collections
from collections.abc import Callable, Container, Iterator, Sequence

from bpfsee.arch.aarch64.code.instructions import BYTES, Control, Instruction

_FARTHEST = 4000  # instructions


def made_addresses(
    instructions: Sequence[Instruction],
    at: Callable[[int], Instruction],
    computed: Container[int],
    loaded: Container[int],
) -> Iterator[tuple[Instruction, int]]:
    """Gives what `adr` makes, and those of these addresses that are computed or loaded from.

    `instructions` may lack those that neither branch nor take part in making an address.
    """
    pages: dict[int, dict[int, int]] = {}  # by register, and by the instruction's address
    for each in instructions:
        if (address := each.made_address) is not None and each.word >> 31:
            pages.setdefault(each.destination, {})[each.address] = address
        elif address is not None:
            yield each, address
    paths = None
    for each in instructions if pages else ():
        if each.base not in pages:
            continue
        offset, wanted = (
            (each.added, computed) if each.loaded_at is None else (each.loaded_at, loaded)
        )
        own = pages[each.base]
        if offset is not None and any(page + offset in wanted for page in own.values()):
            paths = paths or _Paths(instructions, at)
            found = {own[writer] + offset for writer in paths.writers(each) if writer in own}
            yield from ((each, address) for address in sorted(found) if address in wanted)


class _Paths:
    def __init__(
        self, instructions: Sequence[Instruction], at: Callable[[int], Instruction]
    ) -> None:
        self._at, self._first = at, instructions[0].address
        self._switches = [
            each.address for each in instructions if each.control == Control.POINTER_JUMP
        ]
        self._jumpers = collections.defaultdict(list)
        for each in instructions:
            if each.control in (Control.JUMP, Control.BRANCH):
                self._jumpers[each.target].append(each.address)

    def writers(self, user: Instruction) -> Iterator[int]:
        """The instructions that can be the last to write the register which this one reads."""
        seen, waiting = set[int](), self._before(user.address)
        while waiting and len(seen) < _FARTHEST:
            address = waiting.pop()
            if address not in seen and address >= self._first:
                seen.add(address)
                if self._at(address).writes(user.base):
                    yield address
                else:
                    waiting += self._before(address)

    def _before(self, address: int) -> list[int]:
        """Code that nothing else leads to is a case of a switch."""
        previous = [address - BYTES] * self._at(address - BYTES).falls_through
        return [*self._jumpers[address], *previous] or list(self._switches)
