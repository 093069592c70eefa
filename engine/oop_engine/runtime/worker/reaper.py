"""A cleanup process that kills the workers and removes the temporary files after the driver exits.

It detects the driver's exit, even by SIGKILL, as EOF on its standard input. Each line before EOF is
the pid of a worker that has started, or the negated pid of a worker that has exited.
"""

import os
import signal
import sys


def kill_process_group(pid: int) -> None:
    """Kill the worker `pid` and, except on Windows, the other processes in its process group."""
    try:
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)
    except OSError:
        pass


def main(directory: str) -> None:
    worker_pids: set[int] = set()
    for line in sys.stdin:
        pid = int(line)
        worker_pids.add(pid) if pid > 0 else worker_pids.discard(-pid)
    for pid in worker_pids:
        kill_process_group(pid)

    import shutil
    import time

    for _ in range(20):  # A worker that is still terminating may create another file.
        shutil.rmtree(directory, ignore_errors=True)
        time.sleep(0.05)
        if not os.path.exists(directory):
            break


if __name__ == "__main__":
    main(sys.argv[1])
