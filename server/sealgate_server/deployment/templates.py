"""The text of a new deployment's files."""

from collections.abc import Mapping

import tomlkit


def toml_file(comment: str, content: Mapping[str, object]) -> bytes:
    header = "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines())
    return (header + tomlkit.dumps({"version": 1, **content})).encode()


BROKER = """\
The key broker. Keep this folder with the model's owner: it holds the model's key.
Paths are relative to this file. Sealgate's docs/broker.md has every key."""

SERVER = """\
The server. Copy this folder to the confidential VM: the model in it is encrypted.
Paths are relative to this file. Sealgate's docs/server.md has every key."""

PUBLIC_SERVER = """\
The server of a public model. Copy this folder to the confidential VM.
Paths are relative to this file. Sealgate's docs/server.md has every key."""

POLICY = """\
Which machines get which model's key. With no [[allow]] rule, none does.
`sealgate broker approve` adds rules. The broker reads this file at every decision."""

CLIENT_POLICY = "What a caller accepts from this server."

REVOCATIONS = """\
Servers that match an entry stop at their next renewal. `sealgate broker revoke` adds entries.
The broker reads this file at every decision, and grants nothing if it cannot."""

CUSTOMERS = "Who may ask for keys. `sealgate broker add-customer` adds entries."
