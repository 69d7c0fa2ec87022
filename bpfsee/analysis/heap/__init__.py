"""The heap scan: which blocks a process can still reach. It needs no BPF and no root.

capture.py gives a view of a process's memory, and scan.py judges blocks in it.
"""
