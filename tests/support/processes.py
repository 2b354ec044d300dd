"""Detects the processes that tests leave behind. On Linux that includes those whose parent has exited."""

import ctypes
import sys
import time
from contextlib import suppress

import psutil
import pytest

_PR_SET_CHILD_SUBREAPER = 36
# `multiprocessing` keeps these helpers until the interpreter exits.
_HELPER_MODULES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


def adopt_orphans():
    """Make this process the parent of each descendant whose own parent exits, so that it remains a descendant."""
    if sys.platform == "linux":
        assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def list_running_descendants():
    """Return a description of each running descendant, keyed by its `psutil.Process`."""
    current = psutil.Process()
    descriptions = {}
    for process in current.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline()).strip()
            is_helper = process.ppid() == current.pid and any(module in command for module in _HELPER_MODULES)
            if process.status() != psutil.STATUS_ZOMBIE and not is_helper:
                age = time.time() - process.create_time()
                descriptions[process] = f"pid {process.pid}, started {age:.0f} s ago: {command[:200]}"
    return descriptions


def kill_leftover_processes(timeout):
    """Kill the descendants that are still running after `timeout` seconds, and return their descriptions."""
    deadline = time.monotonic() + timeout
    while (leftovers := list_running_descendants()) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in leftovers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return list(leftovers.values())


@pytest.fixture(scope="session", autouse=True)
def fail_on_leftover_processes():
    """Fail the session if a process outlives all other fixtures. pytest reports the error on the last test."""
    adopt_orphans()
    yield
    if leftovers := kill_leftover_processes(timeout=2):
        pytest.fail("\n".join(["A test of this session left processes behind:", *leftovers]), pytrace=False)
