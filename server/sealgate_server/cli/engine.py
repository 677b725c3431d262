"""`sealgate engine`."""

from sealgate_server.cli.output import command_group

app = command_group("Manage the SGLang engine.")
