#!/usr/bin/env bash
# Proves the ranges in pyproject.toml: installs the run-time dependencies into a scratch virtualenv, and runs
# tests there. The main one proves neither end, since the test tools hold some versions back.
#
#   scripts/test_versions.sh oldest   the floor of each, with the newest of whatever those need
#   scripts/test_versions.sh newest   what a user gets today
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The default transport uses grpcio's private interface, which any release may change.
tests=(tests/server/test_transports.py tests/server/test_queueing.py tests/wire/test_codec.py)
case ${1:-} in
  newest) ;;
  oldest)
    tests+=(
      tests/server/test_bounds.py tests/client/test_clients.py          # gRPC, protobuf, metrics
      tests/server/http tests/server/test_renewal.py                    # aiohttp, orjson
      tests/cli/test_main.py tests/cli/test_convert.py                  # typer, rich
      tests/formats/bundle/test_version2.py tests/test_without_torch.py # xxhash, numpy
    )
    ;;
  *)
    echo "usage: $0 oldest|newest" >&2
    exit 2
    ;;
esac

"$python" - "$1" >"$scratch/wanted.txt" <<'WANTED'
import sys, tomllib
from packaging.requirements import Requirement

for need in map(Requirement, tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]):
    floors = [each.version for each in need.specifier if each.operator == ">="]
    assert len(floors) == 1, f"{need} must have one floor, written with >="
    print(f"{need.name}=={floors[0]}" if sys.argv[1] == "oldest" else need)
WANTED
"$python" -m venv --without-pip "$scratch"
"$python" -m pip --python "$scratch/bin/python" install -q --no-compile --only-binary=:all: -r "$scratch/wanted.txt"
# Everything else comes from PYTHON's environment, which goes last on the path.
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
echo "import site; site.addsitedir('$("$python" -c "$packages")')" >"$("$scratch/bin/python" -c "$packages")/rest.pth"

"$scratch/bin/python" -W error - "$scratch/wanted.txt" <<'VERIFY'
import importlib, importlib.metadata, pathlib, pkgutil, sys
from packaging.requirements import Requirement
from ragbag.wire import generated

print("Testing under", end="")
for need in map(Requirement, pathlib.Path(sys.argv[1]).read_text().split()):
    found = importlib.metadata.distribution(need.name)
    assert found.version in need.specifier, f"{need.name} {found.version} is not {need}"
    assert found.locate_file("").is_relative_to(sys.prefix), f"{need.name} comes from the main environment"
    print(f" {need.name}=={found.version}", end="")
print()
for stub in pkgutil.iter_modules(generated.__path__, f"{generated.__name__}."):
    importlib.import_module(stub.name)
VERIFY
"$scratch/bin/python" -m pytest -q -n 2 --dist loadfile "${tests[@]}"
