"""Prompts of an exact length, made without the model's tokenizer: the server's `usage` does the counting."""

import functools
import random
from dataclasses import dataclass

from sealgate.errors import InputError
from sealgate_server.overhead.endpoint import EXTENSIONS, Endpoint, Prompt, RequestFailed
from sealgate_server.overhead.result import Load

# So common that, after a space, each is one token in nearly every vocabulary. `calibrate` checks that.
WORDS = (
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be", "by", "at"),
    *("this", "have", "from", "or", "one", "had", "not", "but", "what", "all", "were", "we", "when", "your"),
    *("can", "said", "there", "use", "an", "each", "which", "she", "do", "how", "their", "if", "will", "up"),
    *("other", "about", "out", "many", "then", "them", "these", "so", "some", "her", "would", "make", "like"),
    *("him", "into", "time", "has", "look", "two", "more"),
)
_IDS = range(100, 250)  # in even the smallest vocabulary
_OPENING = "Go"  # the first word has no space before it, so it never varies
_UNIQUE_TOKENS = 12  # caches match from the start, so the rest can be the same each time
_ANSWER_TOKENS = 4


def random_words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


@dataclass(frozen=True)
class Filler:
    """Chat where that gives the exact length, since real traffic pays for tokenizing; else token ids."""

    template_tokens: int | None  # of a chat with no words; None if the endpoint takes no chat
    tokens_per_word: float
    added_to_ids: int | None  # None if the endpoint takes no token ids

    @property
    def exact(self) -> bool:
        return self.tokens_per_word == 1 or self.added_to_ids is not None

    def prompt(self, load: Load, index: int) -> Prompt:
        tokens, output_tokens = load.input_tokens or 1, load.output_tokens or 1
        by_ids = self.added_to_ids is not None and tokens > self.added_to_ids
        room = -1 if self.template_tokens is None else tokens - self.template_tokens
        if room >= 0 and not (by_ids and (self.tokens_per_word != 1 or room < _UNIQUE_TOKENS)):
            words = round(room / self.tokens_per_word)
            unique = min(words, _UNIQUE_TOKENS)
            return _chat([random_words(unique), _same_words(words - unique)], output_tokens)
        if by_ids:
            count = tokens - (self.added_to_ids or 0)
            ids = random.choices(_IDS, k=min(count, _UNIQUE_TOKENS))
            return Prompt({"prompt": ids + _same_ids(count - len(ids))}, output_tokens)
        shortest = self.template_tokens if self.added_to_ids is None else self.added_to_ids + 1
        raise InputError(f"the shortest prompt that this server takes has {shortest} tokens, not {tokens}")


async def calibrate(endpoint: Endpoint) -> Filler:
    """Also leaves the endpoint with the extensions that it takes."""

    async def count(prompt: Prompt) -> int:
        return (await endpoint.generate(prompt)).input_tokens

    async def first_count(prompt: Prompt) -> int:
        endpoint.extensions = EXTENSIONS
        while True:
            try:
                return await count(prompt)
            except RequestFailed as failure:
                if not failure.refused or not endpoint.extensions:
                    raise
                endpoint.extensions = endpoint.extensions[:-1]

    template_tokens, tokens_per_word, chat_refusal = None, 1.0, None
    try:
        template_tokens = await first_count(_chat([], _ANSWER_TOKENS))
        tokens_per_word = (await count(_chat(list(WORDS), _ANSWER_TOKENS)) - template_tokens) / len(WORDS)
    except RequestFailed as failure:
        if not failure.refused:
            raise
        template_tokens, chat_refusal = None, failure
    if tokens_per_word <= 0:
        raise RequestFailed("no-usage", "the server's `usage` does not grow with the prompt")
    ids = Prompt({"prompt": _same_ids(_UNIQUE_TOKENS)}, _ANSWER_TOKENS)
    try:
        added_to_ids = await (first_count if chat_refusal else count)(ids) - _UNIQUE_TOKENS
    except RequestFailed as failure:
        if chat_refusal:
            raise chat_refusal from None
        if failure.cause in ("connection", "timeout", "http-429"):
            raise
        return Filler(template_tokens, tokens_per_word, None)
    return Filler(template_tokens, tokens_per_word, added_to_ids)


def _chat(parts: list[str], output_tokens: int) -> Prompt:
    text = " ".join(filter(None, [_OPENING, *parts]))
    return Prompt({"messages": [{"role": "user", "content": text}]}, output_tokens)


@functools.lru_cache(maxsize=1)
def _same_words(count: int) -> str:
    return " ".join(random.Random(0).choices(WORDS, k=count))


@functools.lru_cache(maxsize=1)
def _same_ids(count: int) -> list[int]:
    return random.Random(0).choices(_IDS, k=count)
