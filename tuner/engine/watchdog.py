"""End an engine whose owner died: `watchdog LEADER MARKER`, with a pipe from the owner as standard input.

Ray kills a worker's direct children along with it, so the watchdog moves itself one level down.
"""

import os
import select
import sys

from tuner.engine.tree import ProcessTree


def _watch(tree: ProcessTree) -> None:
    while True:
        tree.members()
        if select.select([sys.stdin], [], [], 2)[0]:
            break
    # An owner that has stopped the engine itself says so before it closes the pipe.
    if not sys.stdin.buffer.read():
        tree.end(grace_s=2)


if __name__ == "__main__" and os.fork() == 0:
    _watch(ProcessTree(int(sys.argv[1]), sys.argv[2]))
