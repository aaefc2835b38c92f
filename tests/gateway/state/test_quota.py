"""The arithmetic of limits, with the time passed in."""

from datetime import UTC, datetime

from cachewall.config.policy import Limits
from cachewall.state.local_quota import LocalQuota
from cachewall.state.quota import QuotaUsage, Reservation, check_limits

AN_HOUR_TO_NEW_YEAR = datetime(2026, 12, 31, 23, tzinfo=UTC).timestamp()


def make_reservation(day="2026-12-31", prompt_tokens=10, output_tokens=0, **limits):
    return Reservation("id", "acme", Limits(**limits), day, prompt_tokens, output_tokens)


def spent_today_and_this_month(quota, day):
    usage = quota.usage_before(make_reservation(day), now=0)
    return usage.tokens_today, usage.tokens_this_month


def test_a_debt_drains_at_the_limits_rate_and_the_wait_is_exact():
    quota = LocalQuota()
    reservation = make_reservation(requests_per_minute=2)

    def refusal_at(now):
        return check_limits(reservation, quota.usage_before(reservation, now), now=0)

    for _ in range(2):
        assert refusal_at(100) is None
        quota.reserve(reservation)
    assert refusal_at(100).wait_seconds == 30
    assert refusal_at(129) is not None
    assert refusal_at(130.001) is None


def test_a_generous_max_tokens_is_admitted_and_a_prompt_past_the_limit_is_not():
    generous = make_reservation(output_tokens=10**6, tokens_per_minute=100)
    assert check_limits(generous, QuotaUsage(), now=0) is None

    too_long = make_reservation(prompt_tokens=101, tokens_per_minute=100)
    assert "less than this prompt" in check_limits(too_long, QuotaUsage(), now=0).message


def test_budgets_start_again_at_midnight_and_on_the_first():
    quota = LocalQuota()
    quota.spend("2026-12-30", 60)
    quota.spend("2026-12-31", 35)
    assert spent_today_and_this_month(quota, "2026-12-31") == (35, 95)

    reservation = make_reservation(tokens_per_month=100)
    refusal = check_limits(reservation, quota.usage_before(reservation, now=0), now=AN_HOUR_TO_NEW_YEAR)
    assert refusal.wait_seconds == 3600

    assert spent_today_and_this_month(quota, "2027-01-01") == (0, 0)
    quota.spend("2026-12-31", 5)  # a request that began last year
    assert spent_today_and_this_month(quota, "2027-01-01") == (0, 0)


def test_a_request_from_before_midnight_does_not_bring_its_days_spending_into_the_next():
    quota = LocalQuota()
    quota.spend("2027-01-01", 1, nanos=2)
    quota.adopt("2026-12-31", QuotaUsage(tokens_today=90, tokens_this_month=90, nanos_today=90, nanos_this_month=90))
    assert (quota.tokens_today, quota.tokens_this_month, quota.nanos_today, quota.nanos_this_month) == (1, 1, 2, 2)
