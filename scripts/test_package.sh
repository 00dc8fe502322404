#!/usr/bin/env bash
# Installs the package as a user would, outside the checkout, and serves a checkpoint with it.
#
#   scripts/test_package.sh wheel   a wheel built from the sdist
#   scripts/test_package.sh git     the committed tree, through git+file://
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${PYTHON:-python}")
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

case ${1:-} in
  wheel)
    "$python" -m build --outdir dist "$repo" >build.log 2>&1 || { cat build.log; exit 1; }
    package=$(echo dist/*.whl)
    ;;
  git) package=git+file://$repo ;;
  *)
    echo "usage: $0 wheel|git" >&2
    exit 2
    ;;
esac
"$python" -m venv venv
venv/bin/pip install -q --no-compile -c "$repo/constraints.txt" "$package"

venv/bin/python - <<'SAVE'
import torch
model = torch.nn.ModuleDict({"item": torch.nn.Embedding(50, 16), "rnn": torch.nn.LSTM(16, 8)})
torch.save(model.state_dict(), "model.pt")
SAVE
venv/bin/ragbag serve model.pt --port 0 >serve.log 2>&1 &
server=$!
for _ in $(seq 300); do
  address=$(grep -oEm1 '127\.0\.0\.1:[0-9]+' serve.log) && break
  sleep 0.2
done
cat serve.log
venv/bin/ragbag lookup "$address" item=3,1,4
venv/bin/ragbag check model.pt --server "$address" --max-error 0.05
kill "$server"
wait "$server"
server=
