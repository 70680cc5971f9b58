#!/usr/bin/env bash
# Writes the secrets that are missing into secrets/, beside this file. The hub's token is HF_TOKEN, or empty.
set -euo pipefail
folder=$(dirname "$0")/secrets

# Compose mounts each file with its mode, for containers with other users. So the folder is what keeps them private.
install -d -m 700 "$folder"
umask 022
for name in service_token auth_token database_password; do
    [[ -s $folder/$name ]] || od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > "$folder/$name"
done
[[ -s $folder/hub_token ]] || printf %s "${HF_TOKEN:-}" > "$folder/hub_token"
echo "The service's token is in $folder/service_token."
