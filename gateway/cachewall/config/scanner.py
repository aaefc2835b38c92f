"""Reads the configuration's files, and finds out which of them have changed.

It polls, because file events do not survive a ConfigMap's symlink swap, nor cross network file systems.

This file is also the program that `scanner_process` runs, so it imports only from the standard library.
"""

import errno
import os
import pickle
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

POLICY_SUFFIXES = (".yaml", ".yml")
MAX_FILE_BYTES = 4 * 1024 * 1024
READ_TIMEOUT_S = 10
SETTLE_S = 0.2  # between two looks, which shows whether a file is still being written

# `(PATH, FILE)` is a file, `(PATH, FOLDER)` is a folder of policies, and `(PATH, NAME)` is an entry of that folder.
Key = tuple[str, str]
FILE = ""
FOLDER = "."

# A file's bytes, or the `errno` of the attempt to read it. A folder, and an entry that is no policy, have no bytes.
Content = bytes | int
Contents = dict[Key, Content]
Changes = dict[Key, Content | None]  # None for what is gone

_CHUNK_BYTES = 65536
_MAX_LOOKS_AT_A_FOLDER = 3
_FINE_CLOCK_TICK_S = 0.05  # of a file system whose times have fractions of a second
_COARSE_CLOCK_TICK_S = 2.0
_PROGRESS_EVERY_S = 0.5


class _ReadFile(NamedTuple):
    metadata: tuple[int, ...]
    content: Content


class FileScanner:
    """Reports how files differ from what it has reported so far, which at first is `known`. Every method blocks.

    A file is read only if its metadata has changed, and is reported only if its bytes have. With `times_out`, a read
    that takes `READ_TIMEOUT_S` counts as failed. That uses SIGALRM, and so works only on the main thread.
    """

    def __init__(
        self, known: Contents, *, times_out: bool = False, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._reported = dict(known)
        self._times_out = times_out
        if times_out:
            signal.signal(signal.SIGALRM, _raise_timeout)
        self._on_progress = on_progress
        self._read_files: dict[Key, _ReadFile] = {}

    def read(self, key: Key) -> Contents:
        """Read a file, or a folder with its entries, as it is now."""
        contents = self._look([key])
        self._reported.update(contents)
        return contents

    def scan(self, keys: Collection[Key], force: bool) -> Changes:
        """Return the changes to these files and folders. With `force`, every file is read, whatever its metadata.

        It waits for the files to come to rest, but only briefly, so that one that keeps changing holds up no other.
        """
        if force:
            self._read_files.clear()
        contents = self._look(keys)
        if contents == self._reported:
            return {}
        later = self._look_again(keys)
        if later != contents:
            contents = self._without_unfinished_writes(later, self._look_again(keys))

        changes: Changes = {key: None for key in self._reported if key not in contents}
        changes.update((key, content) for key, content in contents.items() if self._reported.get(key) != content)
        self._reported = contents
        if len(self._read_files) > len(contents):
            self._read_files = {key: file for key, file in self._read_files.items() if key in contents}
        return changes

    def close(self) -> None:
        """Do nothing, since it keeps no file open."""

    def _look_again(self, keys: Collection[Key]) -> Contents:
        time.sleep(SETTLE_S)
        return self._look(keys)

    def _without_unfinished_writes(self, contents: Contents, later: Contents) -> Contents:
        """Put back what was last reported of each file that, as a later look shows, was caught in a write."""
        finished = dict(contents)
        for key in {key for key, _ in contents.items() ^ later.items()}:
            if _was_being_written(contents.get(key), later.get(key)):
                finished.pop(key, None)
                if key in self._reported:
                    finished[key] = self._reported[key]
        return finished

    def _look(self, keys: Collection[Key]) -> Contents:
        contents = {}
        for key in keys:
            path, kind = key
            if kind == FOLDER:
                contents.update(self._look_at_folder(path))
            else:
                contents[key] = self._look_at_file(key, path)
        return contents

    def _look_at_folder(self, folder: str) -> Contents:
        """Look at a folder's entries. If a symlink swap falls into that, start again, so as not to mix versions."""
        try:
            for _ in range(_MAX_LOOKS_AT_A_FOLDER):
                version = _version_of(folder)
                contents = self._look_at_entries(folder)
                if _version_of(folder) == version:
                    break
        except OSError as error:
            return {(folder, FOLDER): error.errno or errno.EIO}
        return contents

    def _look_at_entries(self, folder: str) -> Contents:
        contents: Contents = {(folder, FOLDER): b""}
        for name in os.listdir(folder):
            if name.startswith((".", "#")):  # A ConfigMap and editors keep their own files under such names.
                continue
            key = (folder, name)
            if name.lower().endswith(POLICY_SUFFIXES):
                contents[key] = self._look_at_file(key, f"{folder}/{name}")
            else:
                contents[key] = b""
        return contents

    def _look_at_file(self, key: Key, path: str) -> Content:
        self._on_progress()
        try:
            status = os.stat(path)
        except OSError as error:
            return error.errno or errno.EIO
        metadata = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        earlier = self._read_files.get(key)
        if earlier is not None and earlier.metadata == metadata:
            return earlier.content

        may_change_unseen = _changed_in_this_clock_tick(status)
        content = self._read_in_time(path)
        # Other failures are tried again at each look, but one that timed out would hold up every look.
        if content == errno.ETIMEDOUT or (isinstance(content, bytes) and not may_change_unseen):
            self._read_files[key] = _ReadFile(metadata, content)
        return content

    def _read_in_time(self, path: str) -> Content:
        if not self._times_out:
            return read_content(path)
        signal.alarm(READ_TIMEOUT_S)
        try:
            return read_content(path)
        finally:
            signal.alarm(0)


def read_content(path: str) -> Content:
    """Read a file, or enough of it to show that it is too large."""
    content = b""
    try:
        with open(path, "rb", buffering=0) as file:
            while len(content) <= MAX_FILE_BYTES and (chunk := file.read(_CHUNK_BYTES)):
                content += chunk
    except OSError as error:
        return error.errno or errno.EIO
    return content


def _was_being_written(content: Content | None, later: Content | None) -> bool:
    """Say whether a file that differs at a later look was missing, unreadable or only partly written at first."""
    if not isinstance(content, bytes) or not content:
        return True
    return isinstance(later, bytes) and later.startswith(content)


def _changed_in_this_clock_tick(status: os.stat_result) -> bool:
    """Say whether a file has changed so lately that a further write could leave its times as they are."""
    tick_s = _FINE_CLOCK_TICK_S
    if status.st_ctime_ns % 10**9 == 0:
        tick_s = _COARSE_CLOCK_TICK_S
    return abs(time.time() - status.st_ctime) < tick_s


def _version_of(folder: str) -> tuple[str, str]:
    """Return where a folder's path leads, and where the link does by which Kubernetes swaps a ConfigMap's files."""
    return os.path.realpath(folder), os.path.realpath(f"{folder}/..data")


def _raise_timeout(*_: object) -> None:
    raise OSError(errno.ETIMEDOUT, "timed out")


def _answer_calls() -> None:
    """Run a scanner for the process at the other end of standard output, which is a socket, until that closes it.

    The first message is the known contents, and each later one is a method's name and its arguments. A reply of None
    says that the call is still making progress.
    """
    with open(1, "rb", closefd=False) as calls, open(1, "wb", closefd=False) as replies:
        last_message_at = time.monotonic()

        def reply(value: object) -> None:
            nonlocal last_message_at
            pickle.dump(value, replies)
            replies.flush()
            last_message_at = time.monotonic()

        def on_progress() -> None:
            if time.monotonic() - last_message_at > _PROGRESS_EVERY_S:
                reply(None)

        scanner = FileScanner(pickle.load(calls), times_out=True, on_progress=on_progress)
        while calls.peek(1):
            method, arguments = pickle.load(calls)
            last_message_at = time.monotonic()
            reply(getattr(scanner, method)(*arguments))


if __name__ == "__main__":
    _answer_calls()
