"""Is it allowed: the policy, and the one decision that broker, client and auditor share."""

from sealgate.policy.decision import Approval, Asker, decide, verify_bundle
from sealgate.policy.rules import Policy, Rule, load_policy

__all__ = ["Approval", "Asker", "Policy", "Rule", "decide", "load_policy", "verify_bundle"]
