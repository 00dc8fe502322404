#!/usr/bin/env bash
# Puts grpc-js in build/tools for `make test-fleet`, and grpcurl and nginx too unless they are on the path. It needs
# npm, micromamba, and Debian or Ubuntu. nginx is only unpacked, since installing it would start a web server.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
tools=$repo/build/tools
export PATH=$tools/bin:$PATH
mkdir -p "$tools/bin" "$tools/nginx"

cp "$repo"/examples/node/package*.json "$tools"
npm ci --silent --ignore-scripts --no-audit --prefix "$tools"

if ! command -v grpcurl >/dev/null; then
  micromamba create -q -y -p "$tools/grpcurl" -c conda-forge grpcurl=1.9.3
  ln -sf ../grpcurl/bin/grpcurl "$tools/bin"
fi
if ! command -v nginx >/dev/null; then
  cd "$tools/nginx"
  apt-get download -qq nginx
  dpkg -x nginx_*.deb .
  ln -sf ../nginx/usr/sbin/nginx ../bin
fi
