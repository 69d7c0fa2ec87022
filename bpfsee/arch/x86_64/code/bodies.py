"""The code that runs in one function's frame, up to its tail calls."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from iced_x86 import FlowControl, Instruction, Mnemonic, OpKind

from bpfsee.arch.x86_64.code.code import Code
from bpfsee.arch.x86_64.code.flow import Flow
from bpfsee.arch.x86_64.code.instructions import CALLS, JUMPS, falls_through, is_atomic, is_padding
from bpfsee.arch.x86_64.code.pointers import table_targets
from bpfsee.arch.x86_64.unwinding import Kind

_LARGEST_BODY = 20_000  # instructions
_LARGEST_FATAL_FUNCTION = 4096  # bytes
_NEVER_RETURN = ("abort", "__assert_fail", "__chk_fail", "__stack_chk_fail", "_Unwind_Resume")


@dataclass
class Body:
    following: dict[int, list[int]] = field(default_factory=dict)
    returns: list[Instruction] = field(default_factory=list)
    calls: list[Instruction] = field(default_factory=list)  # and system calls
    waits: set[int] = field(default_factory=set)  # atomic instructions and system calls
    likely_fatal: set[int] = field(default_factory=set)  # calls that padding follows
    tail_calls: set[int] = field(default_factory=set)
    likely_tail_calls: set[int] = field(default_factory=set)  # through tables
    has_switch: bool = False
    escapes: bool = False  # by a jump to another library, or to code that isn't known

    @property
    def is_leaf(self) -> bool:
        """It may still make system calls, or abort."""
        goes_on = (self.following[call.ip] for call in self.calls if call.ip not in self.waits)
        return not (self.tail_calls or self.escapes or any(goes_on))

    def is_in_busy_loop(self, address: int) -> bool:
        """One that waits for a lock or the kernel seldom repeats."""
        after = self._after([address])
        return address in after and address not in self._after(after & self.waits)

    def _after(self, addresses: Iterable[int]) -> set[int]:
        seen: set[int] = set()
        waiting = list(addresses)
        while waiting:
            fresh = set(self.following.get(waiting.pop(), ())) - seen - self.likely_fatal
            seen |= fresh
            waiting += fresh
        return seen


class Bodies:
    def __init__(self, code: Code, flow: Flow) -> None:
        self._code, self._flow = code, flow
        self.of = functools.cache(self._walk)
        self._may_return = functools.cache(self._has_way_out)

    def _walk(self, entry: int) -> Body:
        code, body = self._code, Body()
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
                if not self._comes_back(instruction):
                    following = []
                elif instruction.is_call_near and is_padding(code.at(instruction.next_ip)):
                    body.likely_fatal.add(address)
            elif control in (*JUMPS, FlowControl.INDIRECT_BRANCH):
                targets = code.targets(instruction)
                if targets is None and (cases := self._switch_cases(instruction)):
                    body.has_switch = True
                    waiting += cases
                elif not targets:
                    body.escapes = True
                    if targets is None:
                        likely = table_targets(code, self._flow, instruction)
                        body.likely_tail_calls.update(filter(self._begins_a_frame, likely))
                following += targets or ()
            if control != FlowControl.NEXT or instruction.next_ip in code.starts:
                left = {to for to in following if to != entry and self._begins_a_frame(to)}
                body.tail_calls |= left
                following = [to for to in following if to not in left]
            if is_atomic(instruction) or instruction.mnemonic == Mnemonic.SYSCALL:
                body.waits.add(address)
            body.following[address] = following
            waiting += following
        return body

    def _comes_back(self, call: Instruction) -> bool:
        code = self._code
        if code.function_at(call.ip) != code.function_at(call.next_ip):
            return False
        if code.slots.get(code.slot_used_by(call) or 0) in _NEVER_RETURN:
            return False
        return any(map(self._may_return, code.targets(call) or [0]))

    def _has_way_out(self, entry: int) -> bool:
        start, end = self._code.function_at(entry) or (0, 0)
        if not 0 < end - start <= _LARGEST_FATAL_FUNCTION:
            return True
        instructions = list(self._code.between(start, end))
        runs_on = falls_through(instructions[-1]) and not instructions[-1].is_call_near
        return runs_on or any(
            each.flow_control in (FlowControl.RETURN, FlowControl.INDIRECT_BRANCH)
            or (each.flow_control in JUMPS and not start <= each.near_branch_target < end)
            for each in instructions
        )

    def _begins_a_frame(self, address: int) -> bool:
        return address in self._code.starts and self._code.frame_at(address) == (Kind.RSP, 0)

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
