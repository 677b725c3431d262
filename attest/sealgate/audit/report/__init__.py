"""An audit as one HTML page, for a reader who is no engineer."""

from sealgate.audit.report.making import make_report

__all__ = ["make_report"]
