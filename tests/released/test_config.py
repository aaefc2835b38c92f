"""A configuration that a release accepted is still accepted, and means the same."""

import json

import pytest

from tests.released.every_key import ENVIRONMENT
from tests.released.scenarios import understood_config


def without_new_keys(today, recorded):
    """Leave out of today's data the keys that the release did not have, at every depth."""
    if isinstance(today, dict) and isinstance(recorded, str):  # A key was its hash alone, and now may have more.
        assert (today["name"], today["expires"]) == (None, None)
        return today["hash"]
    if isinstance(today, dict) and isinstance(recorded, dict):
        return {key: without_new_keys(value, recorded[key]) for key, value in today.items() if key in recorded}
    if isinstance(today, list) and isinstance(recorded, list) and len(today) == len(recorded):
        return [without_new_keys(*items) for items in zip(today, recorded, strict=True)]
    return today


@pytest.mark.parametrize("name", ["init", "every-key"])
def test_every_setting_and_default_means_what_it_did(release, name, monkeypatch):
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    recorded = json.loads((release / f"config/{name}.json").read_text())

    today = understood_config(release / "config" / name)

    assert without_new_keys(today, recorded) == recorded
