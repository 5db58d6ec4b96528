"""Runs functions in another process, since a fault on a card spoils the process that met it."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")

# Long enough for a driver to compile the kernels for a card that has only their PTX.
PATIENCE_SECONDS = 120.0


class Fault(Exception):
    """The function raised, killed its process or did not return."""


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends this process.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            try:
                result = function(*arguments)
            except Exception as error:
                connection.send((None, f"{type(error).__name__}: {error}"))
            else:
                connection.send((result, None))


class Worker:
    """Keeps its process until `stop`, as opening a card takes a second."""

    def __init__(self, preload: str) -> None:
        # The server imports torch once, and forks processes that have never touched CUDA or OpenMP.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([preload])
        self._process: Any = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._process is None:
            self._connection, theirs = self._context.Pipe()
            with theirs:
                process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
            self._process = process
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(PATIENCE_SECONDS):
                result, error = self._connection.recv()
            else:
                result, error = None, f"no answer in {PATIENCE_SECONDS:g} seconds"
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            result, error = None, f"the process died: {cause}"
        if error is not None:
            self.stop()
            raise Fault(error)
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
