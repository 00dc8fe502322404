import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

ROOT = Path(__file__).parents[2]
PROTOS, GENERATED = ROOT / "protos", ROOT / "src/ragbag/wire/generated"
REMEDY = "run python scripts/generate_stubs.py"


def without_json_names(message):
    """protoc adds them to a descriptor set, and leaves them out of a stub."""
    for descriptor, value in message.ListFields():
        if descriptor.name == "json_name":
            message.ClearField("json_name")
        elif descriptor.name in ("message_type", "nested_type", "field"):
            for part in value:
                without_json_names(part)
    return message


def test_the_committed_stubs_match_the_protos(tmp_path):
    protos = [str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'set'}"]
    subprocess.run([*protoc, *protos], check=True, cwd=PROTOS)
    files = {
        f"{Path(f.name).stem}_pb2": f
        for f in FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    }
    assert len(files) == len(protos) > 0
    for suffix in ("py", "pyi"):
        assert {stub.stem for stub in GENERATED.glob(f"*_pb2.{suffix}")} == set(files), REMEDY
    for name, file in files.items():
        stub = FileDescriptorProto.FromString(
            import_module(f"ragbag.wire.generated.{name}").DESCRIPTOR.serialized_pb
        )
        assert without_json_names(stub) == without_json_names(file), REMEDY


def test_the_stubs_are_no_newer_than_the_oldest_protobuf_allowed():
    def version(text):
        return tuple(map(int, text.split(".")))

    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (floor,) = (need.removeprefix("protobuf>=") for need in needs if need.startswith("protobuf"))
    for stub in GENERATED.glob("*_pb2.py"):
        generator = stub.read_text().partition("# Protobuf Python Version: ")[2].split()[0]
        assert version(generator) <= version(floor)


def test_go_and_java_clients_can_be_generated():
    for stub in GENERATED.glob("*_pb2.py"):
        options = import_module(f"ragbag.wire.generated.{stub.stem}").DESCRIPTOR.GetOptions()
        assert "/" in options.go_package  # protoc-gen-go refuses a bare name
        assert options.java_package.startswith("ragbag.")
        assert options.java_multiple_files
