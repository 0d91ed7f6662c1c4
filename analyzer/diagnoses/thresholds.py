"""Every threshold of the rules, with its reason."""

from dataclasses import dataclass

from traceml.analyzer.result import Severity
from traceml.errors import TraceMLError


@dataclass(frozen=True)
class Thresholds:
    """The shares of steady-state wall time at which a finding is a warning, and critical."""

    warning: float = 0.10
    critical: float = 0.25

    def __post_init__(self) -> None:
        if not 0 < self.warning <= self.critical <= 1:
            raise TraceMLError(
                f"The warning threshold ({self.warning * 100:g}%) must be above 0 and at most the "
                f"critical one ({self.critical * 100:g}%), which must be at most 100%."
            )

    def severity(self, share: float) -> Severity:
        if share >= self.critical:
            return "critical"
        return "warning" if share >= self.warning else "info"
