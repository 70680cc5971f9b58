"""A stand-in for `docker`: `docker.py STATE_FOLDER PROGRAM COMMAND...`. Every image holds PROGRAM as its `vllm`.

As under the daemon, a container is no descendant of the client, outlives it, and gets only the variables that `-e`
names. Each is a folder under STATE_FOLDER. Options that would break a trial are errors here.
"""

import argparse
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

STATE, PROGRAM = Path(sys.argv[1]), json.loads(sys.argv[2])


def fail(message):
    print(f"docker: Error response from daemon: {message}", file=sys.stderr)
    sys.exit(125)


def run(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for names in (["-e", "--env"], ["-v", "--volume"], ["--label"], ["--gpus"]):
        parser.add_argument(*names, action="append", default=[])
    for name in ("--name", "--network", "--entrypoint", "--ipc", "--shm-size"):
        parser.add_argument(name)
    parser.add_argument("--rm", action="store_true")
    parser.add_argument("image")
    parser.add_argument("inner", nargs=argparse.REMAINDER)
    given = parser.parse_args(words)
    if given.network != "host":
        fail("the container's loopback is not the machine's")
    if given.volume and (STATE / "no-mounts").exists():
        fail("authorization denied by plugin")
    if (folder := STATE / given.name).exists():
        fail("Conflict. The container name is already in use")
    pairs = (each.partition("=") for each in given.env)
    env = {name: value if equals else os.environ[name] for name, equals, value in pairs if equals or name in os.environ}
    program, *arguments = [*([given.entrypoint] if given.entrypoint else ["vllm", "serve"]), *given.inner]
    if program != "vllm":
        fail(f"{program}: executable file not found in $PATH")
    folder.mkdir()
    with (STATE / "runs.jsonl").open("a") as runs:
        print(json.dumps({"words": words, "env": env, "gpus": given.gpus, "labels": given.label}), file=runs)
    # The shell stands for the daemon: it has a session of its own, loses its parent, and reports the exit status.
    waiter = '"$@" & echo $! > pid.new; mv pid.new pid; wait $!; echo $? >&0'
    reader, writer = os.pipe()
    if os.fork() == 0:
        command = ["/bin/sh", "-c", waiter, "sh", *PROGRAM, *arguments]
        subprocess.Popen(command, env=env, cwd=folder, stdin=writer, start_new_session=True)
        os._exit(0)
    os.close(writer)
    signal.signal(signal.SIGTERM, lambda *_: send(folder, signal.SIGTERM))
    status = int(os.read(reader, 8) or 137)
    if given.rm:
        shutil.rmtree(folder, ignore_errors=True)
    sys.exit(status)


def pid_of(folder):
    try:
        return int((folder / "pid").read_text())
    except OSError:
        fail(f"No such container: {folder.name}")


def send(folder, number, wait_s=0):
    """SIGKILL ends all of a container's processes, as the end of its first process does."""
    pid = pid_of(folder)
    with contextlib.suppress(ProcessLookupError):
        group, ended = os.getpgid(pid), os.pidfd_open(pid)
        (os.killpg if number == signal.SIGKILL else os.kill)(group if number == signal.SIGKILL else pid, number)
        return bool(select.select([ended], [], [], wait_s)[0])
    return True


match sys.argv[3:]:
    case ["run", *words]:
        run(words)
    case ["inspect", "--format", "{{.State.Pid}}", name]:
        print(pid_of(STATE / name))
    case ["stop", "-t", seconds, name]:
        if not send(STATE / name, signal.SIGTERM, int(seconds)):
            send(STATE / name, signal.SIGKILL, 10)
    case ["rm", "-f", "-v", name]:
        send(STATE / name, signal.SIGKILL, 10)
        shutil.rmtree(STATE / name, ignore_errors=True)
    case other:
        sys.exit(f"the stand-in has no `docker {' '.join(other)}`")
