#!/usr/bin/env bash
# Installs the package as a user would, outside the checkout, and without torch. Then it converts, checks and
# serves a state dict and an exported archive, which PYTHON's torch writes.
#
#   scripts/test_package.sh wheel   a wheel built from the sdist
#   scripts/test_package.sh git     the committed tree, through git+file://
#   scripts/test_package.sh image   the wheel that the Dockerfile builds, and then tests/image; as root
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${PYTHON:-python}")
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# Builds as binutils 2.35 would, where the assembler can pretend. Every other target tests the full build.
old_assembler=-Wa,-march=+noavx_vnni
if echo | "${CXX:-c++}" -xc++ -c "$old_assembler" -o /dev/null - 2>/dev/null; then
  export CXXFLAGS="${CXXFLAGS:-} $old_assembler"
else
  old_assembler=
fi

case ${1:-} in
  wheel)
    "$python" -m build --outdir dist "$repo" >build.log 2>&1 || { cat build.log; exit 1; }
    package=$(echo dist/*.whl)
    ;;
  git) package=git+file://$repo ;;
  image)
    PYTHONPATH=$repo/tests "$python" -m image.dockerfile stages >build.log 2>&1 || { cat build.log; exit 1; }
    package=$(echo stages/image/dist/*.whl)
    ;;
  *)
    echo "usage: $0 wheel|git|image" >&2
    exit 2
    ;;
esac
"$python" -m venv venv
kilobytes() { du -sB1000 "$@" venv | cut -f1; }
files=$(kilobytes --apparent-size) blocks=$(kilobytes)
venv/bin/pip install -q -c "$repo/constraints.txt" "$package"
files=$((($(kilobytes --apparent-size) - files) / 1000)) blocks=$((($(kilobytes) - blocks) / 1000))
echo "Installed with dependencies and bytecode: $files MB of files (target: under 150), in $blocks MB of disk blocks"
[ "$files" -lt 150 ]

venv/bin/python - "$repo" <<'CONTENTS'
import importlib.resources, importlib.util, pathlib, sys
assert importlib.util.find_spec("torch") is None, "torch was installed"
for name in ("protos/ragbag/v1/ragbag.proto", "protos/inference/open_inference.proto"):
    assert (importlib.resources.files("ragbag") / name).read_bytes() == pathlib.Path(sys.argv[1], name).read_bytes()
CONTENTS
venv/bin/ragbag cpu | tee cpu.log
[ -z "$old_assembler" ] || grep -q '^ISA left out  avx2_vnni ' cpu.log

"$python" - <<'SAVE'
import json
import torch
from torch import nn

class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.rnn, self.head = nn.Embedding(50, 16), nn.GRU(16, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, seen):
        return self.head(self.rnn(self.item(seen))[0][:, -1])

torch.manual_seed(0)
parts = {"item": nn.Embedding(50, 16), "lstm": nn.LSTM(16, 8), "gru": nn.GRU(16, 8)}
torch.save(nn.ModuleDict(parts).state_dict(), "model.pt")
net, seen = Ranker(), torch.randint(50, (3, 4))
torch.export.save(torch.export.export(net, (seen,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), "ranker.pt2")
with open("request.json", "w") as file:
    json.dump({"inputs": {"seen": seen.tolist()}, "expected": net(seen).tolist()}, file)
SAVE

serve() {
  : >serve.log
  venv/bin/ragbag serve "$1" --port 0 >serve.log 2>&1 &
  server=$!
  for _ in $(seq 300); do
    address=$(grep -oEm1 '127\.0\.0\.1:[0-9]+' serve.log) && break
    sleep 0.2
  done
  cat serve.log
}
stop() {
  kill "$server"
  wait "$server"
  server=
}

for source in model.pt ranker.pt2; do
  venv/bin/ragbag convert "$source" -o model.ragbag
  venv/bin/ragbag check "$source" --bundle model.ragbag --max-error 0.05 | tail -n 3
  serve "$source"
  venv/bin/ragbag lookup "$address" item=3,1,4
  venv/bin/ragbag check "$source" --server "$address" --max-error 0.05 | tail -n 3
  [ "$source" = model.pt ] || venv/bin/python - "$address" <<'SCORE'
import json, sys
import numpy, ragbag
with open("request.json") as file, ragbag.Client(sys.argv[1]) as client:
    request = json.load(file)
    numpy.testing.assert_allclose(client.score(request["inputs"])["output"], request["expected"], atol=0.02)
SCORE
  stop
done

if [ "$1" = image ]; then
  cd "$repo"
  # The image listens on every address, so it gets a network that has only loopback.
  IMAGE_FOLDER=$scratch/stages unshare --net sh -c 'ip link set lo up && exec "$0" -m pytest -q tests/image' "$python"
fi
