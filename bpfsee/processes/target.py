"""What to trace, and for how long."""

from dataclasses import dataclass, field

from bpfsee.errors import UsageError
from bpfsee.processes.launch import Launch
from bpfsee.processes.selection import ProcessFilter
from bpfsee.quoting import shell_line


@dataclass(frozen=True, kw_only=True)
class Target:
    """Exactly one of `launch`, `pids`, `cgroup` and `everything` is given."""

    launch: Launch | None = None
    pids: tuple[int, ...] = ()
    cgroup: str | None = None
    everything: bool = False

    wait_all: bool = False  # for a command's descendants too
    children: bool = False  # take in the present descendants of `pids`
    allow_bystanders: bool = False  # let processes outside a cgroup pay for its probes
    duration: float | None = None  # seconds
    processes: ProcessFilter = field(default_factory=ProcessFilter)

    def __post_init__(self) -> None:
        if sum(map(bool, (self.launch, self.pids, self.cgroup, self.everything))) != 1:
            raise UsageError("name one target: `-- COMMAND`, `-p PID`, `--cgroup PATH` or `--all`.")
        for is_misplaced, option, place in (
            (self.wait_all and not self.launch, "--wait-all", "`-- COMMAND`"),
            (self.children and not self.pids, "--children", "`-p PID`"),
            (self.allow_bystanders and not self.cgroup, "--allow-bystanders", "`--cgroup PATH`"),
        ):
            if is_misplaced:
                raise UsageError(f"{option} goes with {place}.")

    @property
    def is_open(self) -> bool:
        """Whether unrelated processes can come and go."""
        return bool(self.cgroup or self.everything)

    def __str__(self) -> str:
        if self.launch:
            return shell_line(self.launch.argv)
        if self.pids:
            return f"pid {', '.join(map(str, self.pids))}"
        return f"cgroup {self.cgroup}" if self.cgroup else "all processes"
