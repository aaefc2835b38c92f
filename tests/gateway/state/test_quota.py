from datetime import UTC, datetime

from cachewall.config.policy import Limits
from cachewall.state.quota import Claim, Standing, Tally, refusal

NEW_YEARS_EVE = datetime(2026, 12, 31, 23, tzinfo=UTC).timestamp()


def claim(day="2026-12-31", prompt=10, output=0, **limits):
    return Claim("id", "acme", Limits(**limits), day, prompt, output)


def test_a_debt_drains_at_the_limits_rate_and_the_wait_is_exact():
    tally, each = Tally(), claim(requests_per_minute=2)
    for _ in range(2):
        assert refusal(each, tally.standing(each, 100), 0) is None
        tally.take(each)
    assert refusal(each, tally.standing(each, 100), 0).wait_seconds == 30
    assert refusal(each, tally.standing(each, 129), 0)
    assert refusal(each, tally.standing(each, 130.001), 0) is None


def test_a_generous_max_tokens_is_admitted_and_a_prompt_past_the_limit_is_not():
    assert refusal(claim(output=10**6, tokens_per_minute=100), Standing(), 0) is None
    assert "less than this prompt" in refusal(claim(prompt=101, tokens_per_minute=100), Standing(), 0).message


def test_budgets_start_again_at_midnight_and_on_the_first():
    tally = Tally()
    tally.spend("2026-12-30", 60)
    tally.spend("2026-12-31", 35)
    assert tally.standing(claim(), 0)[-2:] == (35, 95)
    assert refusal(claim(tokens_per_month=100), tally.standing(claim(), 0), NEW_YEARS_EVE).wait_seconds == 3600
    assert tally.standing(claim("2027-01-01"), 0)[-2:] == (0, 0)
    tally.spend("2026-12-31", 5)  # a request that began last year
    assert tally.standing(claim("2027-01-01"), 0)[-2:] == (0, 0)
