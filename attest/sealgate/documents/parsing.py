"""TOML and JSON into documents, with errors that name the file, the key and the likely spelling."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ValidationError, ValidationInfo

from sealgate.documents.files import read_text
from sealgate.errors import InputError, printable

_Model = TypeVar("_Model", bound=BaseModel)
_MAX_PROBLEMS_SHOWN = 5
_MAX_PROBLEMS_READ = 1000
_PASTING_SLIPS = {
    "(?m)^```": "The file has a Markdown fence (```); remove those lines.",
    "[\u201c\u201d\u2018\u2019]": "The file has curly quotes; TOML needs straight ones.",
    "[\u00a0\u200b\u202f\ufeff]": "The file has a non-breaking or invisible space; type that line again.",
}


def _beside_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).absolute()


# A path in a file is relative to that file, not to the working directory.
RelativePath = Annotated[Path, AfterValidator(_beside_file)]


def load_toml(model: type[_Model], path: Path) -> _Model:
    return parse_toml(model, read_text(path), path)


def parse_toml(model: type[_Model], text: str, path: Path) -> _Model:
    try:
        return model.model_validate(tomllib.loads(text), context={"folder": path.parent})
    except tomllib.TOMLDecodeError as error:
        hint = next((hint for signs, hint in _PASTING_SLIPS.items() if re.search(signs, text)), "")
        raise InputError(f"{path} is not valid TOML: {error}", next_step=hint) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except ValidationError as error:
        raise InputError(f"{path}: {describe(model, error)}") from None


def parse_json(model: type[_Model], data: bytes | str, source: object) -> _Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        raise InputError(f"{source}: {describe(model, error)}") from None


def describe(model: type[BaseModel], error: ValidationError) -> str:
    """What is wrong and where, without the values."""
    if error.error_count() > _MAX_PROBLEMS_READ:
        return f"it is another kind of document ({error.error_count():,} keys or values are wrong)"
    problems = []
    # A misspelt key also shows as a missing one, and the misspelling is the cause.
    found = sorted(error.errors(include_input=False), key=lambda item: item["type"] != "extra_forbidden")
    for problem in found[:_MAX_PROBLEMS_SHOWN]:
        location = problem["loc"]
        key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
        if problem["type"] == "extra_forbidden":
            problems.append(f"unknown key `{key}`{_suggestion(model, location)}")
        elif problem["type"] == "missing":
            problems.append(f"`{key}` is missing")
        else:
            message = problem["msg"].removeprefix("Value error, ")
            problems.append(f"`{key}`: {message}" if key else message)
    return "; ".join(map(printable, problems))


def _suggestion(model: type[BaseModel], location: Sequence[int | str]) -> str:
    tables = [model]
    for part in location[:-1]:
        # A part that is no field is a list's index, or the name of an entry such as a tenant.
        if fields := [table.model_fields[str(part)] for table in tables if part in table.model_fields]:
            tables = [inner for field in fields for inner in _tables_in(field.annotation)]
    known = [name for table in tables for name in table.model_fields]
    nearest = difflib.get_close_matches(str(location[-1])[:100].lower(), known, n=1)
    return f" (did you mean `{nearest[0]}`?)" if nearest else ""


def _tables_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _tables_in(argument)
