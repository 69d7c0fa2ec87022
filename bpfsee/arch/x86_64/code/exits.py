"""Where to see a function end, without ever misleading code that reads the stack.

A return probe is cheap, but replaces the return address. So it goes only on functions that can't
look at that, call back, block or throw. The others get plain probes on their ways out.
"""

from iced_x86 import Mnemonic, Register

from bpfsee.arch.x86_64.code.bodies import Bodies
from bpfsee.arch.x86_64.code.code import Code
from bpfsee.arch.x86_64.code.entries import entry_sites
from bpfsee.arch.x86_64.code.epilogues import Epilogues
from bpfsee.arch.x86_64.code.flow import Flow
from bpfsee.arch.x86_64.code.instructions import (
    signed,
)
from bpfsee.arch.x86_64.code.site import Site
from bpfsee.binaries.probe_plans import Request
from bpfsee.binaries.unwind import Kind

_MOST_CALLEES = 24
_BASE_REGISTER = {Kind.RSP: Register.RSP, Kind.RBP: Register.RBP}


class Exits:
    def __init__(self, code: Code, flow: Flow) -> None:
        self._code, self._flow = code, flow
        bodies = Bodies(code, flow)
        self._body, self._epilogues = bodies.of, Epilogues(code, flow, bodies)

    def find(self, request: Request, site: Site) -> tuple[list[Site], bool]:
        """The exits that go with an entry site, and whether they see every return."""
        sites: list[Site] = []
        entry, is_whole = request.address, True
        seen, waiting = {entry}, [entry]
        while waiting:
            function = waiting.pop()
            is_trusted = function in request.trusted
            probe = None if request.debugged else self._return_probe(function, is_trusted)
            if probe and function == entry and probe.address < site.address:
                probe = None  # the entry probe must see the true return address
            # Stepping a ret is no dearer than stepping to set a return probe.
            if probe and (is_trusted or not probe.stepped or probe.address == site.address):
                sites.append(probe)
                continue
            body = self._body(function)
            is_whole &= not body.escapes
            for ret in body.returns:
                early = self._epilogues.sites_before(body, ret, request, site)
                is_whole &= bool(early)
                sites += early
            fresh = (body.tail_calls | body.likely_tail_calls) - seen
            waiting += fresh
            seen |= fresh
        return list(dict.fromkeys(sites)), is_whole

    def _return_probe(self, function: int, trusted: bool) -> Site | None:
        # Anywhere but at a function's start, it would overwrite something else on the stack.
        kind, distance = self._code.frame_at(function)
        is_start = self._flow.is_vouched_for(function) if kind == Kind.UNKNOWN else distance == 0
        if not is_start:
            return None
        if not trusted and not self._minds_its_own_business(function):
            return None
        for site in entry_sites(self._code, self._flow, function):
            loops = self._body(function).is_in_loop(site.address)
            if site.return_slot == 0 and not loops:
                return site._replace(return_slot=-8, on_return=True)
        return None

    def _minds_its_own_business(self, function: int) -> bool:
        seen, waiting = {function}, [function]
        while waiting:
            start = waiting.pop()
            body = self._body(start)
            never_returns = not (body.returns or body.tail_calls or body.escapes)
            if never_returns and start != function:
                continue  # abort and its kin
            if never_returns or body.escapes or len(seen) > _MOST_CALLEES:
                return False
            if any(self._may_read_return_address(address) for address in body.following):
                return False
            callees = [self._code.targets(call) for call in body.calls]
            if not all(callees):
                return False
            fresh = body.tail_calls.union(*filter(None, callees)) - seen
            seen |= fresh
            waiting += fresh
        return True

    def _may_read_return_address(self, address: int) -> bool:
        instruction = self._code.at(address)
        is_pop = instruction.mnemonic == Mnemonic.POP
        if not is_pop and instruction.memory_base not in _BASE_REGISTER.values():
            return False
        kind, distance = self._code.frame_at(address)
        if kind not in _BASE_REGISTER:
            return True
        if is_pop:
            return kind == Kind.RSP and distance == 0
        is_based_there = instruction.memory_base == _BASE_REGISTER[kind]
        return is_based_there and 0 <= signed(instruction.memory_displacement) - distance < 8
