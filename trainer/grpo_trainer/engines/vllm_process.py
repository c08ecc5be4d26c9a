"""vLLM as a child process, whose output is passed on and searched for the cause of its end.

vLLM's last lines point to a "root cause above", and the kubelet keeps only the last lines.
"""

import contextlib
import os
import re
import subprocess
import threading
from collections import deque
from pathlib import Path

_ERROR = re.compile(r"[\w.]*(Error|Exception): .+")
_ERRORS_KEPT, _LINES_KEPT, _LINE_CHARS = 3, 10, 400


class VllmProcess:
    def __init__(self, command: list[str], log_file: Path = Path(os.devnull)) -> None:
        self._errors: dict[str, None] = {}
        self._tail: deque[str] = deque(maxlen=_LINES_KEPT)
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        # A thread, since a worker that outlives the server keeps the pipe open.
        self._copier = threading.Thread(target=self._copy_output, args=[log_file], daemon=True)
        self._copier.start()

    def _copy_output(self, log_file: Path) -> None:
        with log_file.open("ab", buffering=0) as log:
            for line in self.process.stdout or ():
                os.write(1, line)
                with contextlib.suppress(OSError):  # a full volume must not stop generation
                    log.write(line)
                self._tail.append(text := line.decode(errors="replace").strip())
                if (
                    len(self._errors) < _ERRORS_KEPT
                    and "WARNING" not in text
                    and (found := _ERROR.search(text))
                ):
                    self._errors[found[0]] = None

    def cause(self) -> str:
        """Its first errors, or else its last lines. Call it once the process has ended."""
        self._copier.join(timeout=2)
        return "\n".join(line[:_LINE_CHARS] for line in list(self._errors or self._tail))
