"""`sealgate audit`."""

from sealgate_server.cli.output import command_group

app = command_group("Check the audit logs.")
