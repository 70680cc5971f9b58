"""An operator's service, and a user's laptop that shares no files with it."""

import json
import subprocess
from contextlib import ExitStack, suppress

import httpx2
import psutil
import yaml

from tests.contract.server import SIMULATOR, eventually, free_port, is_running
from tests.support import FAST, Workspace, descendants

TOKEN = "open-sesame-0123456789"


class Service(ExitStack):
    """`engines` are the simulator's settings by engine name. Their logs are in `self.workspace.events`."""

    def __init__(self, folder, env=None, engines=None, workspace=None, **settings):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.workspace = workspace or Workspace(folder)
        self.workspace.env |= {"SPECTUNE_TOKEN": TOKEN} | (env or {})
        self.port, self.log = free_port(), folder / "service.log"
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = self.enter_context(httpx2.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60))
        engines = {name: self._simulated(sim) for name, sim in (engines or {"default": {}}).items()}
        self.settings = {"engines": engines} | settings
        self.callback(self._end)
        self.process, self._family = None, []

    def _simulated(self, sim):
        sim = FAST | {"request_log": str(self.workspace.folder / "engine.jsonl")} | sim
        return {"command": SIMULATOR, "env": {"SPECTUNE_SIM": json.dumps(sim), "HF_TOKEN": "hf_operators_secret"}}

    def start(self):
        folder, before = self.workspace.folder, self._starts()
        (folder / "service.yaml").write_text(yaml.safe_dump(self.settings))
        command = [*self.workspace.command, "serve", "--port", str(self.port), "--config", "service.yaml"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=self.workspace.env, stdout=log, stderr=log, process_group=0
            )
        eventually(lambda: self._starts() > before or self.process.poll() is not None, timeout_s=180)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def _starts(self):
        return self.log.read_text().count("Listening on") if self.log.exists() else 0

    def kill(self):
        """Returns the processes that it had started."""
        family = descendants(self.process.pid)
        self._family += family
        self.process.kill()
        self.process.wait()
        return family

    def _end(self):
        if self.process and self.process.poll() is None:
            self._family += descendants(self.process.pid)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.process.kill()
            self.process.wait()
        for member in filter(is_running, self._family):
            with suppress(psutil.Error):
                member.kill()

    def laptop(self, folder):
        folder.mkdir(exist_ok=True)
        return Laptop(folder, self.url)

    def study(self, name="s"):
        return self.http.get(f"/v1/studies/{name}").json()

    def states(self, name="s"):
        return [trial["state"] for trial in self.study(name)["trials"]]

    def until(self, condition, name="s", timeout_s=180):
        """The study, once the condition holds for it."""

        def found():
            with suppress(httpx2.TransportError, json.JSONDecodeError):
                study = self.study(name)
                return "state" in study and condition(study) and study

        try:
            return eventually(found, timeout_s, every_s=0.25)
        except AssertionError as error:
            raise AssertionError(self.log.read_text()[-3000:]) from error

    def ended(self, name="s", timeout_s=180):
        return self.until(lambda study: study["state"] not in ("queued", "running"), name, timeout_s)


class Laptop(Workspace):
    def __init__(self, folder, url):
        super().__init__(folder)
        self.env |= {"SPECTUNE_TOKEN": TOKEN, "SPECTUNE_SERVER": url}

    def study(self, engine=None, **keys):
        """As `Workspace.study`, but the engine is the operator's."""
        path = self.folder / super().study(**keys)
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"engine": engine or {}}, sort_keys=False))
        return path.name


def count(study, state):
    return sum(trial["state"] == state for trial in study["trials"])
