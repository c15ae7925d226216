#!/usr/bin/env bash
# The programs that some tests start. As root on Debian or Ubuntu they are installed; elsewhere those tests are skipped.
set -euo pipefail
if ! command -v helm >/dev/null && [ ! -x .venv-helm/bin/helm ] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix ./.venv-helm --channel conda-forge kubernetes-helm # Debian has none
fi
missing=()
command -v valkey-server >/dev/null || command -v redis-server >/dev/null || missing+=(redis-server)
command -v ip >/dev/null || missing+=(iproute2)
for program in curl jq openssl; do command -v $program >/dev/null || missing+=($program); done
command -v chromium >/dev/null || missing+=(chromium)
docker compose version >/dev/null 2>&1 || command -v docker-compose >/dev/null || missing+=(docker-compose)
[ ${#missing[@]} = 0 ] && exit
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
else
    echo "Not installed, so their tests are skipped: ${missing[*]}"
fi
