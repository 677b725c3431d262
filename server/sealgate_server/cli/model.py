"""`sealgate model`."""

from sealgate_server.cli.output import command_group

app = command_group("Seal a model, and inspect or check a sealed one.")
