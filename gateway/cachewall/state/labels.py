"""Bounds the number of users and tags that the ledger tells apart, since tenants choose them."""

from collections import defaultdict

OTHER = "(other)"

_MAX_LABELS = {"user": 1000, "tag": 100}  # of one tenant in a day
_MAX_LABELS_IN_ALL = 50_000
_ASSURED_LABELS = 10  # that a tenant gets however many the others have


class LabelLimit:
    """Passes the first labels that each tenant uses in a day, and gives all later ones one name."""

    def __init__(self) -> None:
        self._day = ""
        self._seen: dict[tuple[str, str], set[str]] = defaultdict(set)  # by tenant and kind of label
        self._count = 0

    def admit(self, day: str, tenant: str, by: str, label: str) -> str:
        """Return the label to count a request under."""
        if day > self._day:
            self._day = day
            self._seen.clear()
            self._count = 0
        seen = self._seen[tenant, by]
        if label not in seen:
            most = _MAX_LABELS[by] if self._count < _MAX_LABELS_IN_ALL else _ASSURED_LABELS
            if len(seen) >= most:
                return OTHER
            seen.add(label)
            self._count += 1
        return label
