"""The `sealgate` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys


def main() -> None:
    from sealgate.errors import SealgateError
    from sealgate_server.cli.app import app
    from sealgate_server.cli.output import show_error

    try:
        app(prog_name="sealgate")
    except (SealgateError, OSError) as caught:
        error = caught if isinstance(caught, SealgateError) else SealgateError(str(caught))
        show_error(error, as_json="--json" in sys.argv)
        sys.exit(error.exit_code)
