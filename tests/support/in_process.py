"""Running a `cachewall` command in the test's own process, which saves the seconds that its imports take."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from cachewall.cli.main import main


def cachewall_in_process(*args, input=""):
    """Run a command, and return what `subprocess.run` would. It is not for those that serve or set up logging."""
    argv = ["cachewall", *map(str, args)]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(sys, "stdin", io.StringIO(input)),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return subprocess.CompletedProcess(argv, exited.value.code, stdout.getvalue(), stderr.getvalue())
