"""All findings, for people and for scripts."""

from dataclasses import dataclass

from sealgate.errors import Kind, printable
from sealgate_server.doctor.findings import Finding

# By exit code, gravest first. Bad input leads, since the other findings may follow from it.
_VERDICTS = {2: "error", 3: Kind.NOT_GENUINE, 4: Kind.NOT_ALLOWED, 5: Kind.COULD_NOT_CHECK, 1: "error"}


@dataclass(frozen=True)
class Report:
    findings: list[tuple[str, Finding]]  # each with the name of its check
    simulated: bool

    @property
    def exit_code(self) -> int:
        codes = {finding.exit_code for _, finding in self.findings}
        return next((code for code in _VERDICTS if code in codes), 0)

    def as_dict(self) -> dict[str, object]:
        fields = ("status", "id", "message", "next_step")
        return {
            "verdict": _VERDICTS.get(self.exit_code, "ok"),
            "simulated": self.simulated,
            "findings": [
                {"check": name, **{field: getattr(finding, field) for field in fields}}
                for name, finding in self.findings
            ],
        }

    def as_text(self) -> str:
        width, lines = max(len(name) for name, _ in self.findings), []
        for name, finding in self.findings:
            status = "PROBLEM" if finding.status == "problem" else finding.status
            message = f"[{finding.id}] {finding.message}" if finding.id else finding.message
            lines.append(f"{status:7}  {name:{width}}  {_visible(message)}")
            if finding.next_step:
                lines.append(f"{'':{width + 11}}next: {_visible(finding.next_step)}")
        statuses = [finding.status for _, finding in self.findings]
        counts = [statuses.count(status) for status in ("problem", "warning", "skipped")]
        return "\n".join([*lines, "", "Problems: {}. Warnings: {}. Skipped: {}.".format(*counts)])


def _visible(text: str) -> str:
    """Character by character, so that a long value that has to be copied is not cut."""
    return "".join(map(printable, text))
