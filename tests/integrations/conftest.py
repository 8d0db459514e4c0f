import pytest

from opkiln.integrations import ledger, rules
from opkiln.ops.common import takeover


@pytest.fixture
def always_wins(monkeypatch):
    """Take every call that our operators accept, however small or slow."""
    real = rules.why_not
    by_speed = (takeover.TOO_SMALL, takeover.NO_FASTER, takeover.UNMEASURED, takeover.SCATTERED)

    def why_not(*arguments):
        reason = real(*arguments)
        return None if reason in by_speed else reason

    monkeypatch.setattr(rules, "why_not", why_not)
    monkeypatch.setattr(ledger, "SMALLEST_ON_CPU", 0)
    monkeypatch.setattr(ledger, "SMALLEST_ON_GPU", 0)
