"""`sealgate engine`."""

from sealgate_server.cli.output import JsonFlag, command_group, print_json

app = command_group("Manage the SGLang engine.")


@app.command()
def install(as_json: JsonFlag = False) -> None:
    """Install SGLang for the CPU in the cache, for demos and tests, and print its interpreter."""
    from sealgate_server.engine import install_cpu_engine

    python = install_cpu_engine()
    if as_json:
        print_json({"python": str(python)})
    else:
        print(python)
