"""Recorded evidence as people have it: a bundle, or loose files. Judging it releases nothing."""

from sealgate.inspection.files import LooseEvidence, read_files
from sealgate.inspection.findings import Findings
from sealgate.inspection.judging import judge

__all__ = ["Findings", "LooseEvidence", "judge", "read_files"]
