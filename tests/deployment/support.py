"""The files in docker/, parsed."""

import yaml

from tests.support import ROOT

DOCKER = ROOT / "docker"
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())
MANIFEST = {
    (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all((DOCKER / "kuberay.yaml").read_text())
}


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
