#!/usr/bin/env bash
# Builds the Dockerfile with Podman on a base that is made here, and runs `smoke` in it. No image registry is needed.
# It needs root, podman and debootstrap, and about 30 GB of disk. Arguments go to `podman build`.
set -euo pipefail
cd "$(dirname "$0")/.."
base=$(mktemp -d)
trap 'rm -rf --one-file-system "$base"' EXIT
chmod 755 "$base"

debootstrap --variant=minbase --include=python3-venv bookworm "$base" >/dev/null
chroot "$base" python3 -m venv /opt/python
# A package mirror may need this machine's certificates.
cp /etc/ssl/certs/ca-certificates.crt "$base/opt/certificates.crt"
tar -c -C "$base" . | podman import \
    --change "ENV PATH=/opt/python/bin:/usr/sbin:/usr/bin" --change "ENV PIP_CERT=/opt/certificates.crt" - localhost/spa-rl-base

podman build --network=host --layers=false --tag localhost/spa-rl \
    --build-arg BASE=localhost/spa-rl-base --build-arg USER_ID="$(id -u)" "$@" .
podman run --rm --network=none localhost/spa-rl spa-rl run smoke
