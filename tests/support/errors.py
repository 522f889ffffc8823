"""Checks on errors."""

import pytest

WARMING_CALLS = 3  # From the third on, a call takes a shortcut past the planning.


def assert_refused(error, message, call, accepted=lambda: None):
    """`call` raises `error`, and does so in the same words once the caches are warm.

    `accepted` is a like call that works, and whose plan the wrong one must not find.
    """
    messages = []
    for _ in range(WARMING_CALLS + 1):
        with pytest.raises(error, match=message) as caught:
            call()
        messages.append(str(caught.value))
        accepted()
    assert len(set(messages)) == 1
