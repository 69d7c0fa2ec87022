"""Where to see a function end, without ever misleading code that reads the stack.

A return probe is cheap, but replaces the return address. So it goes only on functions that can't
look at that, call back, block or throw. The others get plain probes on their ways out.
"""

import functools
from dataclasses import dataclass, field

from iced_x86 import FlowControl, Instruction, Mnemonic, OpKind, Register

from bpfsee.binaries.probe_plans import Request
from bpfsee.binaries.unwind import Kind
from bpfsee.binaries.x86.code import Code
from bpfsee.binaries.x86.entries import entry_sites
from bpfsee.binaries.x86.flow import Flow
from bpfsee.binaries.x86.instructions import (
    CALLS,
    JUMPS,
    can_be_probed,
    can_take_long,
    falls_through,
    is_emulated,
    signed,
    site_on,
    stack_change,
    written_registers,
)
from bpfsee.binaries.x86.pointers import table_targets
from bpfsee.binaries.x86.site import Site

_LARGEST_BODY = 20_000  # instructions
_MOST_CALLEES = 24
_LONGEST_EPILOGUE = 32
_MOST_SITES_FOR_A_RETURN = 6
_BASE_REGISTER = {Kind.RSP: Register.RSP, Kind.RBP: Register.RBP}


@dataclass
class _Body:
    """The code that runs in one function's frame, up to its tail calls."""

    following: dict[int, list[int]] = field(default_factory=dict)
    returns: list[Instruction] = field(default_factory=list)
    calls: list[Instruction] = field(default_factory=list)  # and system calls
    tail_calls: set[int] = field(default_factory=set)
    likely_tail_calls: set[int] = field(default_factory=set)  # through tables
    has_switch: bool = False
    leaves_file: bool = False  # by a tail call into another library
    escapes: bool = False  # by a jump to code that isn't known

    def is_in_loop(self, address: int) -> bool:
        seen: set[int] = set()
        waiting = [address]
        while waiting and address not in seen:
            fresh = set(self.following.get(waiting.pop(), ())) - seen
            seen |= fresh
            waiting += fresh
        return address in seen


class Exits:
    def __init__(self, code: Code, flow: Flow) -> None:
        self._code, self._flow = code, flow
        self._body = functools.cache(self._walk)

    def find(self, request: Request, site: Site) -> tuple[list[Site], bool]:
        """The exits that go with an entry site, and whether they see every return."""
        sites: list[Site] = []
        entry, is_whole = request.address, True
        seen, waiting = {entry}, [entry]
        while waiting:
            function = waiting.pop()
            is_trusted = request.trusted and function == entry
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
                early = self._before_epilogue(body, ret, request.result)
                if early is None or any(each.address == site.address for each in early):
                    early = [site_on(ret, 0)] if can_be_probed(ret) else []
                is_whole &= bool(early)
                sites += early
            fresh = (body.tail_calls | body.likely_tail_calls) - seen
            waiting += fresh
            seen |= fresh
        return list(dict.fromkeys(sites)), is_whole

    def leaves_file(self, entry: int) -> bool:
        return self._body(entry).leaves_file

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

    def _walk(self, entry: int) -> _Body:
        code, body = self._code, _Body()
        waiting = [entry]
        while waiting:
            address = waiting.pop()
            if address in body.following:
                continue
            instruction = code.at(address)
            control = instruction.flow_control
            if instruction.is_invalid or len(body.following) > _LARGEST_BODY:
                body.escapes = True
                break
            following = [instruction.next_ip] if falls_through(instruction) else []
            if control == FlowControl.RETURN:
                body.returns.append(instruction)
            elif control in CALLS:
                body.calls.append(instruction)
                if code.function_at(address) != code.function_at(instruction.next_ip):
                    following = []  # it doesn't return
            elif control in (*JUMPS, FlowControl.INDIRECT_BRANCH):
                targets = code.targets(instruction)
                if targets is None and (cases := self._switch_cases(instruction)):
                    body.has_switch = True
                    waiting += cases
                elif not targets:
                    body.escapes = True
                    body.leaves_file |= targets is not None
                    if targets is None:
                        likely = table_targets(code, self._flow, instruction)
                        body.likely_tail_calls.update(filter(self._begins_a_frame, likely))
                following += targets or ()
            if control != FlowControl.NEXT or instruction.next_ip in self._starts:
                left = {to for to in following if to != entry and self._begins_a_frame(to)}
                body.tail_calls |= left
                following = [to for to in following if to not in left]
            body.following[address] = following
            waiting += following
        return body

    @functools.cached_property
    def _starts(self) -> set[int]:
        return {start for start, _ in self._code.functions}

    def _begins_a_frame(self, address: int) -> bool:
        return address in self._starts and self._code.frame_at(address) == (Kind.RSP, 0)

    def _switch_cases(self, jump: Instruction) -> list[int]:
        """Every place where a computed jump may land; none if it is a tail call."""
        function = self._code.function_at(jump.ip)
        previous = self._flow.before(jump.ip)
        is_computed = (
            jump.op0_kind == OpKind.REGISTER
            and previous is not None
            and previous.mnemonic in (Mnemonic.ADD, Mnemonic.LEA)
            and previous.op0_register == jump.op0_register
        )
        kind, distance = self._code.frame_at(jump.ip)
        has_frame = kind == Kind.RBP or (kind == Kind.RSP and distance > 0)
        if function is None or not (is_computed or has_frame):
            return []
        instructions = self._code.between(*function)
        return [each.ip for each in instructions if each.mnemonic != Mnemonic.NOP]

    def _before_epilogue(self, body: _Body, ret: Instruction, result: bool) -> list[Site] | None:
        """The jumps that commit to this `ret`: the kernel emulates those, but steps a `ret`."""
        ways: list[tuple[Instruction, int, bool]] = []
        address, return_slot = ret.ip, 0
        for _ in range(_LONGEST_EPILOGUE):
            jumps = self._flow.jumps_into(address, address)
            ways += [(jump, return_slot, True) for jump in jumps if jump.ip in body.following]
            previous = self._flow.before(address)
            if previous is None or address in self._starts:
                return None
            if address not in body.following.get(previous.ip, ()) or not falls_through(previous):
                break
            if previous.is_jcc_short_or_near:
                ways.append((previous, return_slot, False))
                break
            change = stack_change(previous)
            if (
                previous.flow_control != FlowControl.NEXT
                or can_take_long(previous)
                or change is None
                or (result and Register.RAX in written_registers(previous))
            ):
                return None
            address, return_slot = previous.ip, return_slot + change
        else:
            return None
        if not 0 < len(ways) <= _MOST_SITES_FOR_A_RETURN:
            return None
        if body.has_switch and not (len(ways) == 1 and self._checks_stack_guard(ways[0][0])):
            return None  # a case could land past our probes
        if any(not is_emulated(jump) or body.is_in_loop(jump.ip) for jump, _, _ in ways):
            return None
        return [site_on(*way) for way in ways]

    def _checks_stack_guard(self, jump: Instruction) -> bool:
        previous = self._flow.before(jump.ip)
        return previous is not None and previous.segment_prefix == Register.FS
