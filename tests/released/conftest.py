from pathlib import Path

import pytest

RELEASES = sorted(config.parent for config in Path(__file__).parent.glob("*/config"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of each release in turn."""
    return request.param
