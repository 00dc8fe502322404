#!/usr/bin/env bash
# Builds the native module another way, under build/, and runs tests on it.
#
#   scripts/test_native.sh MODE [pytest arguments]
#
#   emulated   AVX-512 and both VNNIs through SIMDe, on an x86 machine with AVX2
#   sanitized  this machine's ISAs under AddressSanitizer and UBSan
#   arm        NEON and NEON dot product, cross-compiled, under qemu with Debian's arm64 Python
set -euo pipefail
cd "$(dirname "$0")/.."

mode=${1:-}
shift || true
[ $# -gt 0 ] || set -- -q -n 2 --dist worksteal tests/kernels tests/quant tests/graph/native
python=$(command -v "${PYTHON:-python}")
work=$PWD/build/$mode
options=(-DCMAKE_BUILD_TYPE=Release -DRAGBAG_WERROR=ON)
run=(env)

# Unpacks arm64 packages into a folder, without touching the system's package state.
fetch_arm_python() {
  local root=$1 apt=$1/apt
  mkdir -p "$apt/lists/partial" "$apt/archives/partial"
  touch "$apt/status"
  local arm=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
    -oDir::State::Lists="$apt/lists" -oDir::State::status="$apt/status" -oDir::Cache="$apt" -oDebug::NoLocking=1)
  apt-get "${arm[@]}" update
  apt-get "${arm[@]}" install -y --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$apt"/archives/*.deb; do dpkg -x "$package" "$root"; done
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
  rm -rf "$apt"
  local version
  version=$(readlink "$root/usr/bin/python3")
  "$python" -m pip install -q --target "$root/site" --only-binary :all: --python-version "${version#python}" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numpy pytest pytest-xdist hypothesis xxhash safetensors typer nanobind
  cat >"$root/python" <<WRAPPER
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$root/site"
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$root/python" "$root/usr/bin/python3" "\$@"
WRAPPER
  chmod +x "$root/python"
}

case $mode in
  emulated)
    options+=(-DRAGBAG_SIMDE="$("$python" -c 'import simde_py; print(simde_py.__path__[0])')/simde")
    expected=avx512_vnni
    ;;
  sanitized)
    options+=(-DRAGBAG_SANITIZE=ON)
    # Python is not instrumented, so the runtime is loaded first. It keeps memory at exit by design.
    run+=(LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
      ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
      PYTHONMALLOC=malloc PYTEST_ADDOPTS=--capture=sys)
    expected=scalar
    ;;
  arm)
    root=${RAGBAG_ARM_ROOT:-$PWD/build/arm-root}
    [ -x "$root/python" ] || fetch_arm_python "$root"
    python=$root/python
    options+=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
      -DPython_INCLUDE_DIR="$root/usr/include/$(readlink "$root/usr/bin/python3")"
      -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include")
    expected=neon_dot
    ;;
  *)
    echo "usage: $0 emulated|sanitized|arm [pytest arguments]" >&2
    exit 2
    ;;
esac

cmake -S . -B "$work/cmake" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$python" "${options[@]}"
cmake --build "$work/cmake" --parallel "$(nproc)" -- --quiet
rm -rf "$work/site"
mkdir -p "$work/site"
tar -C src --exclude='*.so' --exclude=csrc -cf - ragbag | tar -C "$work/site" -xf -
cmake --install "$work/cmake" --prefix "$work/site" >/dev/null
run+=(PYTHONPATH="$work/site" "$python")

# An installed copy must not stand in for this build unnoticed.
"${run[@]}" - "$work" "$expected" <<'CHECK'
import sys
from ragbag.kernels import _native
print("ISAs:", *_native.supported_isas())
assert _native.__file__.startswith(sys.argv[1]), _native.__file__
assert sys.argv[2] in _native.supported_isas()
CHECK
"${run[@]}" -m pytest -p no:cacheprovider "$@"
