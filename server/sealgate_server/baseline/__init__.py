"""A server that is not confidential, to compare with. It has no way to a broker or to a key."""

from sealgate_server.baseline.serving import BaselineConfig, run_baseline

__all__ = ["BaselineConfig", "run_baseline"]
