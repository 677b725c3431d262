"""Checking the broker's and the servers' logs, offline."""

from sealgate.audit.logs import broker_logs, decisions_in
from sealgate.audit.verification import verify_logs

__all__ = ["broker_logs", "decisions_in", "verify_logs"]
