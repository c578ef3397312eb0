"""The `ran` fixture: the ops that reach a device."""

from collections import Counter

import pytest

from rocke import _invoke


@pytest.fixture
def ran(monkeypatch):
    counts, run = Counter(), _invoke.run_again

    def spy(op, *args, **keywords):
        counts[op.name] += 1
        return run(op, *args, **keywords)

    monkeypatch.setattr(_invoke, "run_again", spy)
    return counts
