"""`sealgate broker`."""

from sealgate_server.cli.output import command_group

app = command_group("Run the key broker and edit what it allows.")
