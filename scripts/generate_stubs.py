"""Generates src/ragbag/wire/generated from every file under protos/.

Stubs load only under a protobuf at least as new as their generator, so an old generator is installed into a
scratch folder. Its version sets the protobuf floor in pyproject.toml.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

GENERATOR = "grpcio-tools==1.67.1"

ROOT = Path(__file__).resolve().parents[1]
PROTOS = ROOT / "protos"
GENERATED = ROOT / "src/ragbag/wire/generated"


def main() -> None:
    protos = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    with tempfile.TemporaryDirectory() as scratch:
        tools, out = Path(scratch, "tools"), Path(scratch, "out")
        out.mkdir()
        install = ["install", "--quiet", "--no-deps", "--only-binary=:all:", f"--target={tools}", GENERATOR]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        protoc = ["grpc_tools.protoc", "-I.", f"--python_out={out}", f"--pyi_out={out}", *protos]
        environment = {**os.environ, "PYTHONPATH": str(tools)}
        subprocess.run([sys.executable, "-m", *protoc], check=True, cwd=PROTOS, env=environment)
        for stale in GENERATED.glob("*_pb2.py*"):
            stale.unlink()
        for stub in sorted(out.rglob("*_pb2.py*")):
            (GENERATED / stub.name).write_text(_in_own_pool(stub.read_text()))
            print((GENERATED / stub.name).relative_to(ROOT))


def _in_own_pool(stub: str) -> str:
    return stub.replace(
        "from google.protobuf import descriptor_pool as _descriptor_pool",
        "from ragbag.wire.generated import POOL as _POOL",
    ).replace("_descriptor_pool.Default()", "_POOL")


if __name__ == "__main__":
    main()
