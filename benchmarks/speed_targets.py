"""Assertions on speed that an expected failure can cover without hiding a wrong result."""

import pytest


class SpeedTargetError(AssertionError):
    """A measured time or speed-up misses its target."""


def assert_lower_bound(actual, target):
    if not actual >= target:
        raise SpeedTargetError(f"Expected at least {target:.3g}; measured {actual:.3g}.")


def assert_upper_bound(actual, target):
    if not actual <= target:
        raise SpeedTargetError(f"Expected at most {target:.3g}; measured {actual:.3g}.")


def mark_known_miss(reason):
    """Expect a `SpeedTargetError`. The mark is not strict, because timings vary with the load."""
    return pytest.mark.xfail(reason=reason, raises=SpeedTargetError, strict=False)
