import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfsee.analysis.syscalls import records
from bpfsee.analysis.syscalls.choice import Choice
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.arch import syscalls as abi
from bpfsee.errors import UsageError


def test_every_number_has_a_slot_of_its_own():
    numbered = abi.numbered_syscalls()
    slots = {each.slot for each in numbered}
    assert len(slots) == len(numbered) and max(slots) < abi.ROLE_SLOTS - 1
    assert abi.known_syscalls().keys() <= set(numbered)


@settings(derandomize=True, max_examples=200)
@given(st.integers(-(2**31), 2**31 - 1), st.booleans(), st.integers(0, 4095), st.integers(0, 255))
def test_unpacking_gives_back_what_the_kernel_packed(nr, is_i386, error, bar):
    what = nr % 2**32 | is_i386 << records.NUMBERS["VARIANT_SHIFT"]
    syscall, *outcome = records.unpack(
        what | error << records.NUMBERS["ERROR_SHIFT"] | bar << records.NUMBERS["BAR_SHIFT"]
    )
    assert (syscall.nr, syscall.abi == "i386", outcome) == (nr, is_i386, [error, False, bar])


def test_names_are_recent_and_errors_have_their_usual_ones():
    assert abi.Syscall("x86_64", 462).name == "mseal"
    assert [records.error_name(n) for n in (11, 95, 4000)] == ["EAGAIN", "EOPNOTSUPP", "errno 4000"]


@pytest.mark.parametrize(
    ("words", "taken", "left"),
    [
        ("read WRITE", "read write", "readv syscall_999"),
        ("trace=epoll_*", "epoll_wait epoll_ctl", "poll"),
        ("%file !openat", "open statx", "openat read"),
        ("file", "open", "read"),
        ("trace=signal", "kill rt_sigaction signal", "read"),
        ("trace=ipc", "shmget semop ipc", "read"),
        ("stat", "stat", "stat64"),  # the call, and not the class %stat
        ("!futex read", "write syscall_999", "futex read"),
        ("0 999", "read syscall_999", "write"),
        ("all", "read syscall_999", ""),
    ],
)
def test_choices(words, taken, left):
    choice = Choice(words.split())
    assert all(map(choice.admits, taken.split())) and not any(map(choice.admits, left.split()))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("opnat", "Did you mean openat?"),
        ("%files", "%file, "),
        ("!", "no system call"),
        ("5000", "5000"),
    ],
)
def test_mistakes_are_named(word, message):
    with pytest.raises(UsageError, match=message):
        SyscallsOptions(syscalls=(word,))
