#!/usr/bin/env bash
# Runs the thread pool's tests under ThreadSanitizer. It needs a compiler, and no Python.
set -euo pipefail
cd "$(dirname "$0")/.."

sources=src/ragbag/kernels/csrc
program=build/threads/test_thread_pool
mkdir -p "$(dirname "$program")"
"${CXX:-c++}" -std=c++17 -O1 -g -Wall -Wextra -Werror -fsanitize=thread -pthread -I"$sources" \
  tests/native/test_thread_pool.cpp "$sources"/base/{thread_pool,watch}.cpp -o "$program"

# Before GCC 14 and Clang 18, the sanitizer cannot start under recent kernels' address randomization.
# Some containers forbid turning that off.
run=(env TSAN_OPTIONS=halt_on_error=1)
if setarch "$(uname -m)" -R true 2>/dev/null; then run+=(setarch "$(uname -m)" -R); fi
"${run[@]}" "$program"
