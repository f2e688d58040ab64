"""Divides a test's cases between CI and the slow tests."""

import pytest


def slow_but(cases, *in_ci):
    assert set(in_ci) <= set(cases), f"no such cases: {set(in_ci) - set(cases)}"
    return slow_for(cases, *set(cases) - set(in_ci))


def slow_for(cases, *slow):
    assert set(slow) <= set(cases), f"no such cases: {set(slow) - set(cases)}"
    return [pytest.param(case, marks=[pytest.mark.slow] if case in slow else []) for case in cases]
