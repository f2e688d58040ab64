"""From a padded batch to named per-token results."""

from .forward import forward
from .readouts import LogProbReadout, Readout, ValueReadout
from .request import ForwardRequest, Inputs, Teacher

__all__ = ["ForwardRequest", "Inputs", "LogProbReadout", "Readout", "Teacher", "ValueReadout", "forward"]
