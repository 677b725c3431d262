"""The `[overhead]` table."""

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath


class OverheadConfig(Document):
    baseline: RelativePath  # a result of `sealgate bench run`
    allow_different: tuple[str, ...] = ()
