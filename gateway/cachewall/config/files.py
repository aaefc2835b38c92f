"""A copy in memory of the configuration's files, from which a load reads."""

from collections.abc import Collection
from typing import Protocol

from cachewall.config.scanner import FILE, FOLDER, Changes, Content, Contents, Key


class Scanner(Protocol):
    """A `FileScanner`, in this process or in another."""

    def read(self, key: Key) -> Contents:
        """Read a file, or a folder with its entries."""

    def scan(self, keys: Collection[Key], force: bool) -> Changes:
        """Return the changes to these files and folders."""

    def close(self) -> None:
        """Free what the scanner holds."""


class FileCopies:
    """Keeps `contents` in step with the disk. A file is read when it is first asked for, and later by `refresh`."""

    def __init__(self, contents: Contents, scanner: Scanner) -> None:
        self.contents = contents
        self._scanner = scanner
        self._watched = {key for key in contents if key[1] in (FILE, FOLDER)}
        self._used: set[Key] = set()

    def file(self, path: str) -> Content:
        """Return a file's content."""
        return self._content_of((path, FILE))

    def folder(self, path: str) -> dict[str, Content] | int:
        """Return the contents of a folder's entries by name, or the `errno` of the attempt to list it."""
        own_content = self._content_of((path, FOLDER))
        if isinstance(own_content, int):
            return own_content
        return {
            name: content
            for (folder, name), content in self.contents.items()
            if folder == path and name not in (FILE, FOLDER)
        }

    def refresh(self, *, force: bool = False) -> bool:
        """Take in what has changed on the disk, and return whether anything has."""
        changes = self._scanner.scan(self._watched, force)
        for key, content in changes.items():
            if content is None:
                del self.contents[key]
            else:
                self.contents[key] = content
        return bool(changes)

    def start_load(self) -> None:
        """Begin to note which files and folders are asked for."""
        self._used = set()

    def forget_unused(self) -> None:
        """Stop watching what has not been asked for since `start_load`."""
        self._watched = set(self._used)

    def _content_of(self, key: Key) -> Content:
        if key not in self.contents:
            self.contents.update(self._scanner.read(key))
        self._watched.add(key)
        self._used.add(key)
        return self.contents[key]
