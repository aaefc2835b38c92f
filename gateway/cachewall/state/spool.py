"""Spool files, in which usage waits on disk while the store is down.

Each process writes one file, `WRITER.json`, that holds a JSON `Batch`. Any other process may later claim the file and
write its contents to the store. Every function here blocks.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from cachewall.state.records import Batch
from cachewall.state.store import FORMAT_VERSION
from cachewall.telemetry.logs import fields, log

# Redis remembers for 35 days what each writer has added. An older file could be counted twice.
_MAX_AGE_S = 27 * 86400


class ClaimedSpool(NamedTuple):
    """Another process's spool file, which the claimant deletes once the store has the batch."""

    batch: Batch
    path: Path


def save_spool(path: Path, batch: Batch) -> None:
    """Replace a spool file atomically and durably. Raises `OSError`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial_path = path.with_suffix(".part")
    with partial_path.open("wb") as file:
        file.write(msgspec.json.encode(batch))
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)


def list_spools(folder: Path) -> list[Path]:
    """List the spool files in a folder, claimed or not."""
    return list(folder.glob("*.json"))


def remove_spool(path: Path) -> None:
    """Delete a spool file whose batch the store has. If that fails, the batch is written again, which adds nothing."""
    with suppress(OSError):
        path.unlink()


def claim_spool(path: Path, claimant: str) -> ClaimedSpool | None:
    """Rename a spool file to `WRITER.CLAIMANT.json` and read it. Returns None if it is gone or cannot be used.

    Renaming first means that a newer file from a writer that still runs is not the one deleted afterwards. A file
    that cannot be used is kept with the suffix `.rejected`.
    """
    writer = path.name.partition(".")[0]
    try:
        claimed_path = path.rename(path.with_name(f"{writer}.{claimant}.json"))
        batch = _read_usable_batch(claimed_path)
        if batch is not None:
            return ClaimedSpool(batch, claimed_path)
        rejected_path = claimed_path.rename(claimed_path.with_suffix(".rejected"))
    except OSError:
        return None
    log.error("a spool file is damaged, too old or too new, and is not counted", extra=fields(file=rejected_path))
    return None


def _read_usable_batch(path: Path) -> Batch | None:
    try:
        batch = msgspec.json.decode(path.read_bytes(), type=Batch)
    except msgspec.DecodeError:
        return None
    if batch.version != FORMAT_VERSION:
        return None
    age_seconds = time.time() - path.stat().st_mtime
    if age_seconds >= _MAX_AGE_S:
        return None
    return batch
