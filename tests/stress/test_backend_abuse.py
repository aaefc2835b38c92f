import pytest

from tests.stress import backend_abuse

pytestmark = pytest.mark.slow

ENDINGS = {
    "a regex that blows up, from 8 owners": "400 (CPU time)",
    "a regex that blows up later": "400 (CPU time)",
    "300 overlapping lengths": "400",
    "600,000 digits to tokenize": "400 (CPU time)",
    "a million token ids, 128 times": "400 (context length)",
    "a whole reply with log probabilities": "400 (reply is larger)",
}


def test_costly_requests_are_refused_while_a_quiet_owner_is_served(tmp_path):
    results = backend_abuse.run(tmp_path, short=True, only=ENDINGS)
    assert {name: ending.said for name, ending in results.endings.items()} == ENDINGS
    assert set(results.statuses) == {200}
    assert results.leftover_processes == 0
    assert "Traceback" not in (tmp_path / "backend.log").read_text()
