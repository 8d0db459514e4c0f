import gc

import pytest

from opkiln.integrations import interceptor, ledger, rules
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
    monkeypatch.setattr(ledger.Ledger, "smallest", 0)
    monkeypatch.setattr(interceptor, "SMALLEST_ON_GPU", 0)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()
