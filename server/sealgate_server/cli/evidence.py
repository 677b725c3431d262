"""`sealgate evidence`."""

from sealgate_server.cli.output import command_group

app = command_group("Verify attestation evidence.")
