#!/bin/bash
# Starts the server, prints its greeting, and ends with its status.
set -e -o pipefail
./server | { read -r port && timeout 5 cat <"/dev/tcp/127.0.0.1/$port"; }
