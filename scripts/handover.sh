# Starts bpfsee so that a launched program gets just what this shell was started with.
# The other side is `capture` in bpfsee/processes/caller.py.
#
# Python ignores SIGPIPE before bpfsee can look, and a shell changes the environment, so both are
# read from /proc. The shell is bash because dash forgets that SIGCHLD was ignored.
#
# A script that uses this begins as scripts/bpfsee does. That line sets LC_ALL aside, since bash
# would warn of a locale that isn't installed, and its -p keeps bash from taking functions, options
# or a start-up file from the environment.
# shellcheck shell=bash

# exec_bpfsee PYTHON ARGUMENTS...
exec_bpfsee() {
    local +x field ignored environment descriptor options=()
    while read -r field ignored && [ "$field" != SigIgn: ]; do :; done </proc/$$/status
    environment=$(exec -c "$(command -pv base64)" /proc/$$/environ) || exit 125
    exec {descriptor}<<<"$ignored $environment" || exit 125
    # Beside a large environment, execve may have no room for the longer command line.
    [ ${#environment} -lt 100000 ] || options=(-c)
    exec "${options[@]}" "$1" -I -m bpfsee --started-with "$descriptor" "${@:2}"
}
