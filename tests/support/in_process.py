"""Running a `cachewall` command in the test's own process, which saves the seconds that its imports take."""

import io
import logging
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from cachewall.cli.main import main


def cachewall_in_process(*args, input=""):
    """Run a command, and return what `subprocess.run` would. It is not for those that serve."""
    argv = ["cachewall", *map(str, args)]
    with (
        _logging_restored(),
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(sys, "stdin", io.StringIO(input)),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return subprocess.CompletedProcess(argv, exited.value.code, stdout.getvalue(), stderr.getvalue())


@contextmanager
def _logging_restored():
    """Undo what a command does to logging, which would hide lines from the tests that come after it."""
    ours, root = logging.getLogger("cachewall"), logging.getLogger()
    levels = ours.level, root.level
    try:
        with mock.patch.object(root, "handlers", []):
            yield
    finally:
        ours.setLevel(levels[0])
        root.setLevel(levels[1])
