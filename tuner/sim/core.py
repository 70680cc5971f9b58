"""A stand-in for vLLM's EngineCore process. It does no work; it is there to be left behind by a careless stop."""

import subprocess
import sys

_PROGRAM = "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); signal.pause()"


class Core:
    def __init__(self, *, detached: bool) -> None:
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, "VLLM::EngineCore"]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=detached)
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
