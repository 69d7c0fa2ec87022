# Installs what is missing. The other scripts source this with $root set to the checkout.
# shellcheck shell=sh disable=SC2154

venv=$root/.venv
services=on # "off": servers among the packages are neither started nor enabled

say() { printf 'bpfsee: %s\n' "$*" >&2; }
fail() { say "$@"; exit 125; }

has_bcc() {
    for folder in /usr/lib*/python3*/*-packages/bcc /usr/local/lib*/python3*/*-packages/bcc; do
        [ -d "$folder" ] && return 0
    done
    return 1
}

has_libdw() {
    for file in /usr/lib*/libdw.so.1 /usr/lib/*-linux-gnu/libdw.so.1; do
        [ -e "$file" ] && return 0
    done
    return 1
}

has_compiler() { command -v gcc >/dev/null && [ -e /usr/include/stdio.h ]; }

# The distribution's Python comes first: it outlives a version manager's, and every user can run it.
find_python() {
    for python in /usr/bin/python3 python3 /usr/bin/python3.[1-9][0-9]; do
        "$python" -I -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 10))' \
            2>/dev/null && return 0
    done
    return 1
}

# A launched command can do without BCC, so its user isn't asked for sudo to install that.
needs_probes() {
    case ${1-} in all) return 0 ;; calls | syscalls | leaks) ;; *) return 1 ;; esac
    for word; do
        case $word in
        --) return 1 ;;
        -p* | --pid* | --cgroup* | --all | probes | --engine=probes) return 0 ;;
        esac
    done
    return 1
}

# Sets $missing to the Debian packages that `bpfsee ARGS...` lacks, or with "all", that any command
# does. It starts no process.
find_missing_packages() {
    missing=
    if needs_probes "$@"; then
        has_bcc || missing="$missing python3-bpfcc"
    fi
    case ${1-} in calls | syscalls | leaks | hunt | fault | heap | all)
        has_libdw || missing="$missing libdw1 libelf1" ;;
    esac
    case ${1-} in calls | syscalls | leaks | hunt | fault | all)
        has_compiler || missing="$missing gcc libc6-dev" ;;
    esac
}

# Adds to $missing those of the Debian packages in the file $1 that aren't installed.
find_missing_listed_packages() {
    command -v dpkg-query >/dev/null || return 0
    # A package that a later release renamed provides its old name.
    installed=$(dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides}\n' |
        sed -n 's/^installed //p' | tr -s ' ,' '\n' | sort -u)
    missing="$missing $(grep -v '^#' "$1" | grep -vxF "$installed")"
}

# Whether the virtual environment has the dependencies of kind $1: run or dev.
venv_is_current() {
    # shellcheck disable=SC3013  # every sh on Linux has -nt
    [ -x "$venv/bin/python" ] && [ -e "$venv/.$1-ready" ] &&
        ! [ "$root/setup.cfg" -nt "$venv/.$1-ready" ]
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif [ -t 2 ]; then
        sudo "$@"
    else
        sudo -n "$@"
    fi
}

install_packages() {
    [ $# -gt 0 ] || return 0
    if ! command -v apt-get >/dev/null; then
        say "these are missing (by Debian's names): $*. To install what bpfsee needs:"
        say "  Fedora, RHEL: dnf install python3 python3-bcc elfutils-libs gcc glibc-devel"
        say "  openSUSE:     zypper install python3 python3-bcc libdw1 gcc glibc-devel"
        say "  Arch:         pacman -S python python-bcc libelf gcc"
        return 1
    fi
    say "installing with apt-get: $*"
    # shellcheck disable=SC2016
    as_root sh -c '
        services=$1 && shift
        # policy-rc.d is how Debian is told to start no service.
        policy=/usr/sbin/policy-rc.d
        if [ "$services" = off ] && [ ! -e $policy ]; then
            trap "rm -f $policy" EXIT
            trap "exit 1" HUP INT TERM
            printf "#!/bin/sh\nexit 101\n" >$policy && chmod 755 $policy
        fi
        export DEBIAN_FRONTEND=noninteractive
        apt-get update -qq
        apt-get install -qq -o DPkg::Lock::Timeout=120 -o Dpkg::Use-Pty=0 \
            --no-install-recommends --no-remove "$@" >/dev/null || exit
        [ "$services" = off ] || exit 0
        for package; do systemctl disable "$package.service" 2>/dev/null || true; done
    ' sh "$services" "$@" && return 0
    say "could not install them. As root, run: apt-get install $*"
    return 1
}

# Makes the virtual environment, with the dependencies of kind $1.
install_venv() (
    venv_is_current "$1" && exit 0
    [ -w "$venv" ] || { [ ! -e "$venv" ] && [ -w "$root" ]; } ||
        fail "can't write $venv. Run this once as the owner of the checkout."
    exec 9<"$root/scripts" && flock 9 # a second first run waits for this one
    venv_is_current "$1" && exit 0
    if ! "$venv/bin/python" -I -c 'import pip' 2>/dev/null; then
        find_python || { install_packages python3 python3-venv && find_python; } ||
            fail "Python 3.10 or later is needed, with its venv module."
        say "making a virtual environment in $venv"
        "$python" -I -m venv --clear "$venv" || fail "could not make $venv."
    fi
    requirements=$("$venv/bin/python" -I -c '
import configparser, sys
config = configparser.ConfigParser()
config.read(sys.argv[1])
extra = config["options.extras_require"].get(sys.argv[2], "")
print((config["options"]["install_requires"] + extra).strip())' "$root/setup.cfg" "$1")
    say "installing with pip: $(printf %s "$requirements" | tr '\n' ' ')"
    printf '%s\n' "$requirements" >"$venv/requirements.txt"
    "$venv/bin/python" -I -m pip install -q --disable-pip-version-check \
        -r "$venv/requirements.txt" || fail "pip failed; its message is above."
    # A relative path, so that the checkout can be moved.
    for site in "$venv"/lib/python3*/site-packages; do
        echo ../../../.. >"$site/bpfsee-checkout.pth"
    done
    "$venv/bin/python" -I -m compileall -qq "$root/bpfsee"
    touch "$venv/.run-ready" "$venv/.$1-ready"
    # After `sudo scripts/bpfsee`, the checkout's owner must still be able to update or delete it.
    if [ "$(id -u)" = 0 ] && [ "$(stat -c %u "$root")" != 0 ]; then
        find "$venv" "$root/bpfsee" -uid 0 -links 1 -execdir chown -h --reference="$root" {} + \
            -o -uid 0 -type d -execdir chown -h --reference="$root" {} +
    fi
)
