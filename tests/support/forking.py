"""Starts worker processes by forking them from one process that has already imported torch and transformers.

Each worker is still a real process of its own, with the test's working folder and environment, which can be killed.
It only skips the imports, which take seconds.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from multiprocessing import forkserver, reduction
from unittest import mock

from finetune_engine.util.processes import child_environment

_WORKER = "finetune_engine.worker"
_PRELOADED = [
    "pytest",  # multiprocessing runs the imports of the main script again in each child.
    "peft",
    "datasets",
    "transformers.models.llama.modeling_llama",
    f"{_WORKER}.operations",
    *(f"finetune_engine.{name}" for name in ("data.loading", "data.report", "model.facts", "infer.evaluate", "export")),
]
_READ_ON_IMPORT = ("HF_", "PYTHONPATH")
"""A worker that needs other values of these variables than the fork server had is started in the usual way."""

_workers = []
"""Every worker that has been forked."""


class ForkedWorker:
    """A forked worker, with as much of `Popen`'s interface as the worker's client uses."""

    def __init__(self, stderr, environment):
        child_stdin, stdin = os.pipe()
        stdout, child_stdout = os.pipe()
        streams = [_Descriptor(descriptor) for descriptor in (child_stdin, child_stdout, stderr.fileno())]
        self._process = multiprocessing.get_context("forkserver").Process(target=_serve, args=(streams, environment))
        self._process.start()
        os.close(child_stdin)
        os.close(child_stdout)
        self.stdin = os.fdopen(stdin, "wb")
        self.stdout = os.fdopen(stdout, "rb")
        self.terminate = self._process.terminate
        self.kill = self._process.kill
        self._one_poll = threading.Lock()  # The exit status can be read from the fork server only once.

    def poll(self):
        with self._one_poll:
            return self._process.exitcode

    def wait(self, timeout=None):
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(_WORKER, timeout)
            time.sleep(0.01)
        return status


@contextmanager
def forked_workers():
    """Have every worker that this process starts be forked, where that makes no difference to it."""
    if os.environ.get("FINETUNE_TEST_DEVICE") == "cuda":  # CUDA does not survive a fork.
        yield
        return
    server_variables = _import_variables(child_environment())

    class Popen(subprocess.Popen):
        def __new__(cls, args, *_, **options):
            if list(args)[-1:] == [_WORKER] and _import_variables(options["env"]) == server_variables:
                _workers.append(ForkedWorker(options["stderr"], dict(options["env"])))
                return _workers[-1]
            return super().__new__(cls)

    multiprocessing.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, child_environment()):
        forkserver.ensure_running()
    try:
        with mock.patch.object(subprocess, "Popen", Popen):
            yield
    finally:
        for worker in _workers:
            worker.kill()


class _Descriptor:
    """A file descriptor that is duplicated into the child process when it is passed as an argument."""

    def __init__(self, descriptor):
        self._descriptor = descriptor

    def __reduce__(self):
        return _receive, (reduction.DupFd(self._descriptor),)


def _receive(duplicate):
    return duplicate.detach()


def _import_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_ON_IMPORT)}


def _serve(streams, environment):
    gc.freeze()  # A collection would visit every imported object, and so copy its page.
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.stdin = os.fdopen(0)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    runpy.run_module(_WORKER, run_name="__main__")
