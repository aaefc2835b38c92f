import pytest

from tests.support.drill import BLANK, CASES, CAUGHT, LEAKS, STOPPED, late_write, rejected_prompt

pytestmark = pytest.mark.slow

EXPECTED = {
    rejected_prompt: [LEAKS, STOPPED, STOPPED, STOPPED, LEAKS, CAUGHT, BLANK, CAUGHT, STOPPED],
    late_write: [LEAKS, LEAKS, LEAKS, LEAKS, STOPPED, STOPPED, LEAKS, CAUGHT, STOPPED],
}


@pytest.mark.parametrize("fault", EXPECTED)
def test_the_secret_leaks_with_no_guard_and_each_guard_does_what_the_docs_say(loaded, fault):
    outcomes = {name: fault(loaded, guards).outcome for name, guards in CASES.items()}
    assert outcomes == dict(zip(CASES, EXPECTED[fault], strict=True))
