"""The server's `model` key, and its `[public]` and `[storage]` tables."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, TypeAdapter, ValidationInfo

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.sealed.urls import ModelUrl, checked_endpoint, is_url

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_FOLDER: TypeAdapter[Path] = TypeAdapter(RelativePath)


class PublicConfig(Document):
    policy: RelativePath


class StorageConfig(Document):
    endpoint: Annotated[str, AfterValidator(checked_endpoint)] | None = None
    region: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")] | None = None
    ca_file: RelativePath | None = None  # PEM, trusted as well as the system's CAs


@dataclass(frozen=True)
class HubModel:
    repo: str
    commit: str

    def __str__(self) -> str:
        return f"{self.repo}@{self.commit}"


ModelLocation = Path | ModelUrl | HubModel


def how_to_pin(repo: str, revision: str = "main") -> str:
    return (
        f"write {repo}@COMMIT, with all 40 hex digits. `sealgate init --public {repo}@{revision}` looks "
        "them up, and the model's page has them under Files, History"
    )


def model_location(value: object, info: ValidationInfo) -> ModelLocation:
    is_public = info.data.get("public") is not None
    if isinstance(value, ModelLocation):
        return value
    if not isinstance(value, str):
        raise ValueError("must be text in quotes")
    if is_url(value):
        if is_public:
            raise ValueError("a public model is a folder or owner/model@COMMIT, and not a URL")
        return ModelUrl.parse(value)
    hub_id = HUB_ID.fullmatch(value.strip())
    if not (is_public and hub_id and hub_id["revision"]):
        return _FOLDER.validate_python(value, context=info.context)
    repo, revision = hub_id["repo"], hub_id["revision"]
    if not re.fullmatch(r"[0-9a-fA-F]{40}", revision):
        raise ValueError(f"`{revision}` is no commit hash, and could move: {how_to_pin(repo, revision)}")
    return HubModel(repo, revision.lower())
