"""Identifies files as the kernel's uprobes do, with bpf/inodes.h."""

import mmap

import numpy as np

from bpfsee.engines.probes.kernel.program import Program


def probed_inode(program: Program, fd: int) -> int:
    """Equal for two open files if a probe on one fires in the other."""
    query = program["inode_query"].share()
    with mmap.mmap(fd, 1, mmap.MAP_PRIVATE, mmap.PROT_READ) as mapping:
        query[0] = np.frombuffer(mapping, np.uint8).ctypes.data, 0
        while not query["inode"][0]:  # it gives up if another thread has our memory locked
            program.run_once("learn_inode")
    return int(query["inode"][0])
