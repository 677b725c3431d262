"""JSON Lines as people and tools write them: also indented, as one array, or with empty lines."""

import json
import re
from collections.abc import Iterator

from sealgate.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a BOM in the middle
_SLIPS = {
    "```": "remove the Markdown fence",
    "//": "remove the comment",
    "#": "remove the comment",
    "\u201c": "it has curly quotes",
}


def json_objects(text: str, source: object) -> Iterator[tuple[str, dict[str, object]]]:
    """Each object, after words for where it is. Errors never quote the text."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := _after_space(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            reason = next((it for sign, it in _SLIPS.items() if text.startswith(sign, error.pos)), error.msg)
            raise InputError(f"{source}: line {error.lineno} is not JSON: {reason}") from None
        except (RecursionError, ValueError):
            raise InputError(f"{source}: line {line} is nested too deeply, or has a huge number") from None
        for index, each in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{source}: line {line}" + (f", entry {index}" if isinstance(value, list) else "")
            if not isinstance(each, dict):
                raise InputError(f"{place} is not a JSON object")
            yield place, each
        line += text.count("\n", start, position)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
