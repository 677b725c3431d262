"""`sealgate policy init-data`."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from sealgate.documents.files import read_bytes
from sealgate.errors import InputError, printable
from sealgate.policy.agent_policy import POLICY_FILE, AgentPolicy, describe_agent_policy
from sealgate.policy.init_data import InitData, read_init_data
from sealgate_server.cli.output import print_json

_MAX_INPUT_BYTES = 32 << 20
# These load code into the shell that starts the server, or point into what the host supplies.
_LOADS_CODE = re.compile(r"^(LD_PRELOAD|LD_AUDIT|BASH_ENV)=|[=:]/*(etc/sealgate|model)\b")
_ORIGINS = {
    "chart": "the Helm chart's own rules, unchanged",
    "other": "not the Helm chart's; what follows is only what it claims",
    "none": "none",
}


def show_init_data(file: Path, *, as_json: bool) -> None:
    init_data = _load(file)
    policy = describe_agent_policy(init_data.files.get(POLICY_FILE))
    warnings = dict(_warnings(init_data, policy))
    if as_json:
        print_json(
            {
                "algorithm": init_data.algorithm,
                "digest": init_data.digest.hex(),
                "tdx": {"mr_config_id": init_data.mr_config_id.hex()},
                "snp": {"host_data": init_data.host_data.hex()},
                "files": sorted(init_data.files),
                "agent_policy": asdict(policy),
                "warnings": [{"id": name, "message": message} for name, message in warnings.items()],
            }
        )
        return
    print("\n".join(_contents(init_data, policy)))
    for name, message in warnings.items():
        print(f"Warning [{name}]: {message}")
    print(
        '\nIn a rule with workload = "init-data", beside the measurements of the guest:\n\n'
        f'[allow.tdx]\nmr_config_id = "{init_data.mr_config_id.hex()}"\n\n'
        "or\n\n"
        f'[allow.snp]\nhost_data = "{init_data.host_data.hex()}"\n\n'
        "The host can set this digest and withhold the init-data. So pin only a guest whose built-in\n"
        "agent policy refuses every request. Kata's stock guests allow them all."
    )


def _load(file: Path) -> InitData:
    if file != Path("-"):
        return read_init_data(read_bytes(file, _MAX_INPUT_BYTES), printable(file))
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise InputError(f"standard input is larger than the limit of {_MAX_INPUT_BYTES:,} bytes")
    return read_init_data(data, "standard input")


def _contents(init_data: InitData, policy: AgentPolicy) -> Iterator[str]:
    """The operator's text is quoted and never cut short: the owner must see all that they allow."""
    yield f"Files:         {json.dumps(sorted(init_data.files))}"
    yield f"Agent policy:  {_ORIGINS[policy.origin]}"
    yield f"Exec:          {policy.exec}"
    for container in policy.containers:
        yield f"Image:         {json.dumps(container.image)}"
        yield f"  command:     {json.dumps(container.command)}"
        yield from (f"  variable:    {json.dumps(variable)}" for variable in container.env)
    yield from (f"Unsafe:        {json.dumps(line)}" for line in policy.unsafe_settings)


def _warnings(init_data: InitData, policy: AgentPolicy) -> Iterator[tuple[str, str]]:
    if init_data.is_bare_toml:
        yield "bare-toml", "The digest holds only if the pod has these very bytes, to the last line end."
    if policy.origin == "none":
        yield "no-agent-policy", f"It has no {POLICY_FILE}, so it fixes no container."
    if policy.origin == "other":
        yield "unknown-agent-policy", "Read all of its rules, or generate it yourself and compare the digest."
    if policy.exec == "allowed":
        yield "exec", "The host can run any program in the VM, and so read the model and prompts."
    if policy.unsafe_settings:
        yield "unsafe", "The operator can use its unsafe settings, also with a broker of their own."
    if any(_LOADS_CODE.search(variable) for each in policy.containers for variable in each.env):
        yield "environment", "A variable can load code that is not the image's."
    if "cdh.toml" in init_data.files:
        yield "cdh", "Its cdh.toml can choose where the image comes from and is unpacked: read it."
    if policy.image_disk:
        yield "image-disk", "The image is unpacked on a disk of the host's, under the guest's encryption."
