import re

import pytest

from tests.support.auditing import Hosted

_TIMED_PROMPT = re.compile(r"( [a-zA-Z]){20}")  # The timing check's prompts are single letters.


class QuickHosted(Hosted):
    """Takes time to prefill only the prompts that are timed, since no other check looks at the clock."""

    is_timed = False

    async def _generate(self, request, body):
        self.is_timed = bool(_TIMED_PROMPT.search(str(body)))
        return await super()._generate(request, body)

    def prefill_seconds(self, tokens, cached):
        if self.is_timed:
            return super().prefill_seconds(tokens, cached)
        return self.base_s


@pytest.fixture
def hosted(cleanup):
    return lambda *sizes: cleanup.enter_context(QuickHosted(*sizes))
