"""`sealgate api-key`."""

from sealgate_server.cli.output import command_group

app = command_group("Manage callers' API keys.")
