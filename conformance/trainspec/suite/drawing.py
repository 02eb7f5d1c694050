"""Hypothesis settings for the suite."""

from __future__ import annotations

from hypothesis import HealthCheck, Phase, settings


def briefly(examples: int) -> settings:
    """The same few examples on every run, with no clock, no stored state and no shrinking, which retrains."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
