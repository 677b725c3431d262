import json

import pytest
from pydantic import ValidationError

from sealgate.evidence.types import GpuEvidence, OcspAnswers, Rims, VtpmQuote


@pytest.mark.parametrize(
    ("document", "field"),
    [
        (GpuEvidence, "devices"),
        (GpuEvidence, "switches"),
        (Rims, "manifests"),
        (OcspAnswers, "answers"),
        (VtpmQuote, "pcrs"),
    ],
)
def test_parsing_stops_at_the_first_bad_item(document, field):
    with pytest.raises(ValidationError) as caught:
        document.model_validate_json(json.dumps({field: [0] * 3}))
    assert {error["loc"][1:2] for error in caught.value.errors()} - {()} == {(0,)}
