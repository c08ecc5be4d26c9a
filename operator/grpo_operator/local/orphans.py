"""Keeps a child process from outliving one of ours that is killed."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def end_with_parent() -> None:
    """For `preexec_fn`."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
