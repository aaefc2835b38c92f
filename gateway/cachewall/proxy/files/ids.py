"""The sealed ids of files and batches. An object always has the same, since clients use it as a cursor."""

from typing import NamedTuple

from cachewall.state.file_records import FileRecord, StoredObject
from cachewall.walls.keyring import Keyring
from cachewall.walls.ownership import Sealer, UnsealedId, model_tag

_NO_MODEL = ""
_TICKS_PER_S = 250  # as fine as the seal's five bytes for a time allow


class Position(NamedTuple):
    """An object's place in a list. Its id holds this, so a cursor still works once the object is gone."""

    ticks: int
    upstream_id: str


class Ids(NamedTuple):
    """Seals and opens one tenant's ids.

    A batch's files hold markers and true cache counts, so no model may be given one to read. Their ids are sealed for
    another name than the tenant's, and a prompt cannot open them.
    """

    keyring: Keyring
    identity: str

    def seal(self, record: StoredObject) -> str:
        """Return the id that the tenant sees."""
        is_for_prompts = isinstance(record, FileRecord) and record.content is None
        return self.seal_upstream_id(record.upstream_id, record.origin, record.created, is_for_prompts=is_for_prompts)

    def seal_upstream_id(self, upstream_id: str, origin: bytes, created: float, *, is_for_prompts: bool = False) -> str:
        """Return the id of an object whose record is not at hand."""
        sealer = self._for_prompts if is_for_prompts else self._for_batches
        return sealer.seal(upstream_id, origin, _NO_MODEL, _ticks(created))

    def open(self, sealed_id: str) -> UnsealedId | None:
        """Return what an id holds, or None unless it is this tenant's."""
        return self._for_prompts.open(sealed_id) or self._for_batches.open(sealed_id)

    @property
    def _for_prompts(self) -> Sealer:
        return Sealer(self.keyring, self.identity)

    @property
    def _for_batches(self) -> Sealer:
        return Sealer(self.keyring, f"{self.identity} batches")  # No tenant's name has a space.


def position_of(record: StoredObject) -> Position:
    """Return an object's place in a list."""
    return Position(_ticks(record.created), record.upstream_id)


def is_from_reply(unsealed: UnsealedId) -> bool:
    """Return whether an id was sealed in a model's reply, as that of a file which a tool has made is."""
    return unsealed.model_tag != model_tag(_NO_MODEL)


def _ticks(created: float) -> int:
    return int(created * _TICKS_PER_S)
