"""Other people's clients, each in an environment of its own."""

import os
import subprocess

from tests.support import needs, system_tools
from tests.support.trust import downloading


@downloading()
def _installed(environment, packages):
    try:
        return environment(packages)
    except (OSError, subprocess.CalledProcessError) as error:
        needs.missing(f"cannot install {', '.join(packages)}: {error}")


def python_client(program):
    return _installed(system_tools.python_environment, system_tools.PYTHON_CLIENTS) / program


def node_clients():
    needs.program("npm")
    return _installed(system_tools.node_environment, system_tools.NODE_CLIENTS)


def client_settings(url, api_key, ca_cert):
    """All that a client is told: the usual variables for the address, the key and the certificate."""
    trust = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), str(ca_cert))
    return {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": api_key, **trust}


def run_client(*command, cwd, **variables):
    """Its output. It gets no variable of ours, such as a proxy's address or a key for tracing."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(cwd), **variables}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
