"""Checks on errors."""

import pytest


def assert_refused(error, message, call):
    """`call` raises `error`, and does so in the same words once the caches are warm."""
    messages = []
    for _ in range(2):
        with pytest.raises(error, match=message) as caught:
            call()
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
