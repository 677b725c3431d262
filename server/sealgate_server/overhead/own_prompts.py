"""The user's own prompts, from JSON Lines."""

import hashlib
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import orjson
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from sealgate.documents.files import read_text
from sealgate.documents.parsing import describe
from sealgate.errors import InputError
from sealgate_server.overhead.endpoint import Prompt
from sealgate_server.overhead.filler import random_words
from sealgate_server.overhead.json_lines import json_objects
from sealgate_server.overhead.result import Load
from sealgate_server.overhead.workload import MAX_TOKENS

MAX_PROMPTS_BYTES = 256 << 20
_UNIQUE_WORDS = 6


class _Message(BaseModel, extra="allow"):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _Line(BaseModel):
    prompt: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[list[_Message], Field(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    max_tokens: int | None = Field(
        None, gt=0, le=MAX_TOKENS, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )


@dataclass(frozen=True)
class OwnPrompts:
    digest: str
    prompts: list[Prompt] = field(repr=False)

    def prompt(self, load: Load, index: int) -> Prompt:
        """Behind a few random words, for servers that take a cache salt and ignore it."""
        chosen = self.prompts[index % len(self.prompts)]
        first, *others = chosen.content["messages"]
        words, content = random_words(_UNIQUE_WORDS), first.get("content") or ""
        unique = (
            f"{words}\n{content}" if isinstance(content, str) else [{"type": "text", "text": words}, *content]
        )
        messages = [first | {"content": unique}, *others]
        return Prompt(chosen.content | {"messages": messages}, chosen.output_tokens)


def load_prompts(path: Path, output_tokens: int) -> OwnPrompts:
    """Shuffled the same way each time, so that a short trial is a fair sample, and every run sends it."""
    prompts, digest = [], hashlib.sha256()
    for place, document in json_objects(read_text(path, MAX_PROMPTS_BYTES), path):
        try:
            line = _Line.model_validate(document.get("body", document))  # OpenAI's batch files have a body
        except ValidationError as error:
            raise InputError(f"{place}: {describe(_Line, error)}") from None
        if (line.prompt is None) == (line.messages is None):
            raise InputError(f"{place} must have either `prompt` or `messages`")
        chat = {"messages": [{"role": "user", "content": line.prompt}]} if line.prompt else {}
        content = line.model_dump(include={"messages", "tools"}, exclude_none=True) | chat
        prompts.append(Prompt(content, line.max_tokens or output_tokens))
        try:
            digest.update(orjson.dumps(prompts[-1], option=orjson.OPT_SORT_KEYS))
        except TypeError:
            raise InputError(f"{place} has half of a surrogate pair, or is nested too deeply") from None
    if not prompts:
        raise InputError(f"{path} has no prompts")
    random.Random(0).shuffle(prompts)
    return OwnPrompts(f"sha256:{digest.hexdigest()}", prompts)
