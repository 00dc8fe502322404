#!/bin/sh
# Proves the grpcio and protobuf floors in pyproject.toml: installs exactly those versions into a scratch
# virtualenv, imports every stub, and runs the wire, client and server tests there.
#
# Usage: scripts/check_oldest_grpc.sh [PYTHON], where PYTHON can import ragbag and run its tests.
set -eu
cd "$(dirname "$0")/.."
python=${1:-python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

pins=$("$python" -c '
import tomllib
needs = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]
print(*(need.split(",")[0].replace(">=", "==") for need in needs if need.startswith(("grpcio", "protobuf"))))')

"$python" -m venv "$scratch"
# shellcheck disable=SC2086
"$scratch/bin/python" -m pip install --quiet --only-binary=:all: $pins
# Everything else comes from PYTHON's environment, which goes last on the path.
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
echo "import site; site.addsitedir('$("$python" -c "$packages")')" >"$("$scratch/bin/python" -c "$packages")/rest.pth"

# shellcheck disable=SC2086
"$scratch/bin/python" -W error - $pins <<'PYTHON'
import importlib, pkgutil, sys
import google.protobuf, grpc
from ragbag.wire import generated

for name, module in (("grpcio", grpc), ("protobuf", google.protobuf)):
    assert f"{name}=={module.__version__}" in sys.argv, f"{name} {module.__version__} is not the floor"
for stub in pkgutil.iter_modules(generated.__path__, f"{generated.__name__}."):
    print("imported", importlib.import_module(stub.name).__name__, "under", *sys.argv[1:])
PYTHON
"$scratch/bin/python" -m pytest -q tests/wire/test_codec.py tests/client/test_clients.py tests/server/test_queueing.py
