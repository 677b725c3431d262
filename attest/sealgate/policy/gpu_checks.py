"""Ways in which genuine GPUs can be unwelcome. `gpu.devtools` is in `verify`, as NRAS can report it."""

from sealgate.errors import Check, Kind
from sealgate.policy.platform_checks import APPROVE, not_allowed

GPU_CC_OFF = not_allowed(
    "gpu.cc-off",
    "Confidential computing is off on the GPUs",
    "Ask the host's operator to set the CC mode to `on`, then stop and start the VM.",
)
GPU_COUNT = not_allowed(
    "gpu.count",
    "The number of attested GPUs is not the rule's",
    "Give the server all of its GPUs, or correct `gpu.count` in the rule.",
)
GPU_ARCH = not_allowed("gpu.arch", "The GPUs have another architecture than the rule's", APPROVE)
GPU_MODE = not_allowed("gpu.mode", "The GPUs are in another multi-GPU mode than the rule's", APPROVE)
GPU_HARDWARE_ID = not_allowed("gpu.hardware-id", "A GPU is not among the rule's hardware ids", APPROVE)
GPU_PROTECTED_PCIE = not_allowed(
    "gpu.protected-pcie",
    "In Protected PCIe mode, weights and prompts cross NVLink unencrypted",
    "If nobody can tap the board, set `gpu.allow_unencrypted_nvlink = true` in the rule. "
    "Else use one Hopper GPU, or Blackwell GPUs.",
)
SWITCH_COUNT = not_allowed(
    "switch.count",
    "Protected PCIe needs evidence from every GPU and NVSwitch of the board",
    "Pass all eight GPUs and all four switches to the VM. No rule can allow fewer.",
)
GPU_LOCAL_VERIFICATION = not_allowed(
    "gpu.local-verification",
    "The GPUs were verified without NRAS, which only a rule can allow",
    "On a closed network, set `gpu.allow_local_verification = true` in the rule.",
)
OCSP_STALE = Check(
    "ocsp.stale",
    Kind.COULD_NOT_CHECK,
    "An OCSP answer has expired, so a newer revocation would go unseen",
    "Gather the endorsements again, since they last 24 hours, or set `gpu.allow_stale_ocsp_for` in the rule.",
)
