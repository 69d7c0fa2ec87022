"""The follower: a small process that uses ptrace to stop a target's threads for bpfsee.

It is a process of its own so that the target goes on while bpfsee is busy, stopped or dead.
"""
