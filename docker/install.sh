#!/usr/bin/env bash
# Installs spectune and its locked dependencies, without the dev group, under the given folder.
set -euo pipefail
prefix=$(realpath -m "${1:?usage: install.sh FOLDER}")
cd "$(dirname "$0")/.."

tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
python3 -m pip install --quiet --disable-pip-version-check --target "$tools" "$(grep -o '^uv==[0-9.]*' requirements.lock)"
uv=$tools/bin/uv

"$uv" venv --python 3.11 "$prefix/venv"
export VIRTUAL_ENV=$prefix/venv
# The lock gives the versions and the hashes; this list only selects from it.
"$uv" pip compile --quiet pyproject.toml --constraints requirements.lock --output-file "$tools/needed.txt"
"$uv" pip install --compile-bytecode --require-hashes -r "$tools/needed.txt" --constraints requirements.lock
"$uv" pip install --compile-bytecode --no-deps --build-constraints requirements.lock .

install -D docker/start.sh "$prefix/bin/spectune-start"
ln -s ../venv/bin/{ray,spectune,spectune-sim} "$prefix/bin/"
