"""Finding the output item that each event of a Responses stream is about.

OpenAI gives each event the item's id and its index. Other servers leave either out, give all items one index, or repeat
the items at the end with new ids. So no one label decides.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cachewall.translate.replies.parts import Part
from cachewall_wire.long_job import checkpoint

ItemKind = Literal["message", "reasoning", "call"]

_ITEM_BYTES = 1024  # of memory
_LABEL_BYTES = 128  # beside its text


class Labels(NamedTuple):
    """What an event says of its item."""

    kind: ItemKind
    id: str | None = None
    call_id: str | None = None
    position: int | None = None  # its `output_index`

    def as_keys(self) -> list[Hashable]:
        """Return a key for each label that it has, the most telling first."""
        labels = {"id": self.id or None, "call_id": self.call_id or None, "position": self.position}
        return [(self.kind, name, value) for name, value in labels.items() if value is not None]


@dataclass(slots=True, eq=False)
class Item:
    """How much has been read of one output item."""

    kind: ItemKind
    pieces: list[str] = field(default_factory=list)  # of a message or of reasoning
    summary_index: int = 0
    call: Part | None = None
    announced_arguments: str = ""
    is_announced: bool = False
    is_done: bool = False


class Items:
    """The items of one response."""

    def __init__(self) -> None:
        self.all: list[Item] = []
        self.memory_bytes = 0
        self._by_key: dict[Hashable, Item] = {}
        self._latest: dict[ItemKind, Item] = {}
        self._previous_labels: Labels | None = None

    def find(self, labels: Labels, *, is_announcement: bool = False) -> Item:
        """Return the item that an event continues, or else a new one."""
        if labels == self._previous_labels and not is_announcement:  # as nearly always
            return self._latest[labels.kind]
        item = self._continued(labels, is_announcement=is_announcement) or self._new(labels.kind)
        for key in labels.as_keys():
            if key not in self._by_key:
                self.memory_bytes += _LABEL_BYTES + len(labels.id or "")
            self._by_key[key] = item
        item.is_announced = item.is_announced or is_announcement
        self._latest[labels.kind] = item
        self._previous_labels = labels
        return item

    def match_output(self, output: list[Labels]) -> list[Item]:
        """Return the item for each entry of the whole response's output: by an id, or else by its turn in its kind."""
        unmatched = dict.fromkeys(self.all)
        matches: list[Item | None] = []
        for labels in output:
            checkpoint()
            candidates = map(self._by_key.get, labels.as_keys())
            match = next((item for item in candidates if item and item in unmatched), None)
            matches.append(match)
            if match:
                del unmatched[match]

        in_turn: dict[ItemKind, deque[Item]] = {"message": deque(), "reasoning": deque(), "call": deque()}
        for item in unmatched:
            in_turn[item.kind].append(item)
        items = []
        for labels, match in zip(output, matches, strict=True):
            checkpoint()
            waiting = in_turn[labels.kind]
            if match:
                items.append(match)
            elif waiting:
                items.append(waiting.popleft())
            else:
                items.append(self._new(labels.kind))
        return items

    def _continued(self, labels: Labels, *, is_announcement: bool) -> Item | None:
        with_id = self._by_key.get((labels.kind, "id", labels.id))
        if with_id and not (is_announcement and with_id.is_done):
            return with_id
        candidates = [self._by_key.get(key) for key in labels.as_keys()]
        if labels.position is None:
            candidates.append(self._latest.get(labels.kind))
        for item in candidates:
            if item and not item.is_done and not (is_announcement and item.is_announced):
                return item
        return None

    def _new(self, kind: ItemKind) -> Item:
        self.all.append(Item(kind))
        self.memory_bytes += _ITEM_BYTES
        return self.all[-1]
