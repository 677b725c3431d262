"""Model keys in a KV version 2 engine of Vault or OpenBao."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from sealgate.documents.files import read_text
from sealgate.endorse import VendorConfig
from sealgate.endorse.service import Answer, Service
from sealgate.errors import InputError, Refusal
from sealgate_server.broker import checks
from sealgate_server.broker.keystore import FolderKeyStore, KeyStore, StoredKey, key_name, parse_key
from sealgate_server.config.broker import BrokerConfig, VaultConfig

DEADLINE_SECONDS = 10.0
_MAX_ANSWER_BYTES = 64 << 10
_NO_MODEL = "sha256:" + "0" * 64
# An answer's own words are never shown: a proxy's error page could quote the token or the key.
_MEANINGS = {
    307: "a redirect; set `url` to the active node, or let standbys forward",
    403: "the token is not valid, or its policy does not cover this path",
    404: "no such mount or namespace",
}


class VaultKeyStore:
    """Thread-safe. An outage, or an answer that is not understood, is `broker.key-store`."""

    def __init__(self, config: VaultConfig) -> None:
        self._config = config
        self._service = Service(
            VendorConfig(ca_file=config.ca_file),
            f"{config.url}/v1/",
            unreachable=checks.KEY_STORE,
            bad_answer=checks.KEY_STORE,
            max_bytes=_MAX_ANSWER_BYTES,
        )

    def close(self) -> None:
        self._service.close()

    def probe(self) -> None:
        self.get(_NO_MODEL)

    def get(self, digest: str) -> bytes | None:
        answer = self._ask(self._path(digest))
        match answer.status, _fields(answer):
            case 200, {"data": {"data": dict(secret), "metadata": dict()}}:
                return parse_key(json.dumps(secret), digest, f"the secret at {answer.url}")
            # Never written, or deleted. A wrong mount is also 404, but comes with an error or a warning.
            case 404, {"errors": []} | {"data": {"metadata": dict()}}:
                return None
        raise _unexpected(answer, "a secret of a KV version 2 engine")

    def add(self, digest: str, key: bytes) -> bytes:
        if (held := self.get(digest)) is not None:
            return held
        self._require_version_2()
        secret = StoredKey.of(digest, key).model_dump(mode="json")
        answer = self._ask(self._path(digest), {"options": {"cas": 0}, "data": secret})
        if answer.status not in (200, 400):  # 400 if another writer came first
            raise _unexpected(answer, "a stored secret")
        if (held := self.get(digest)) is None:
            raise InputError(
                f"Vault does not take a key at {answer.url}, where one may have been deleted",
                next_step="Use `vault kv undelete` to bring it back, or `vault kv metadata delete`.",
            )
        return held

    def _require_version_2(self) -> None:
        """Version 1 takes the same request, and ignores check-and-set."""
        answer = self._ask(f"sys/internal/ui/mounts/{self._config.mount}")
        match answer.status, _fields(answer):
            case 200, {"data": {"type": "kv", "options": {"version": "2"}}}:
                return
        raise _unexpected(answer, "a KV version 2 engine")

    def _path(self, digest: str) -> str:
        return f"{self._config.mount}/data/{self._config.prefix}/{key_name(digest)}"

    def _ask(self, path: str, body: object = None) -> Answer:
        # Vault's agent and proxy can be set to require X-Vault-Request.
        headers = {"X-Vault-Token": self._token(), "X-Vault-Request": "true"}
        if self._config.namespace:
            headers["X-Vault-Namespace"] = self._config.namespace
        return self._service.ask(path, json=body, headers=headers, seconds=DEADLINE_SECONDS)

    def _token(self) -> str:
        path = self._config.token_file
        try:
            token = read_text(path, 8192).strip()
        except InputError as error:
            raise checks.KEY_STORE.error("a Vault token", error) from None
        if not re.fullmatch(r"[\w.+/=-]+", token, re.ASCII):
            raise checks.KEY_STORE.error(f"a Vault token and nothing else in {path}", "other text")
        return token


def _fields(answer: Answer) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(answer.body)
    return None


def _unexpected(answer: Answer, what: str) -> Refusal:
    meaning = _MEANINGS.get(answer.status, "something else")
    return checks.KEY_STORE.error(f"{what} at {answer.url}", f"HTTP {answer.status}: {meaning}")


@contextmanager
def open_key_store(config: BrokerConfig) -> Iterator[KeyStore]:
    if config.vault is not None:
        with closing(VaultKeyStore(config.vault)) as store:
            yield store
    else:
        assert config.keys is not None  # the config has one of the two
        yield FolderKeyStore(config.keys)
