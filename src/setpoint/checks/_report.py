"""What a check found, and how that is shown."""

import linecache
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from setpoint.checks.running._blame import Place

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CODES = (
    *("exception", "no-gradient", "wrong-gradient", "wrong-optimum", "activation", "nonfinite"),
    *("mask-leak", "broadcast", "half-precision", "device", "host-sync", "python-loop"),
    *("mutation", "batch-dependence"),
)
GIVEN = "the given inputs"
NO_FIX = "Nothing, if that is what you meant."


@dataclass(frozen=True)
class Finding:
    """One fault or property of a loss.

    Attributes:
        code: The kind of finding, such as `"nonfinite"`.
        severity: `"error"`, `"warning"` or `"note"`.
        message: What happened.
        fix: What to do about it.
        input: The input that shows it.
        file: The file responsible, or `None` where that cannot be traced.
        line: The line in `file`.
    """

    code: str
    severity: Severity
    message: str
    fix: str
    input: str = GIVEN
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        rows = [_wrap(f"{self.severity} [{self.code}] ", self.message, indent=2)]
        rows.append(_wrap("  input: ", self.input))
        if self.file and self.line:
            rows.append(f"  at:    {self.file}:{self.line}")
            if source := linecache.getline(self.file, self.line).strip():
                rows.append(f"         {source}")
        rows.append(_wrap("  fix:   ", self.fix))
        return "\n".join(rows)


@dataclass(frozen=True)
class Skipped:
    """A probe that could not run, and so proves nothing.

    Attributes:
        code: The code that the probe looks for.
        probe: Which probe it was.
        reason: Why it could not run.
        crashed: Whether the checker itself failed, which makes the report not `ok`.
    """

    code: str
    probe: str
    reason: str
    crashed: bool = False


class CheckReport(str):
    """The result of `check`. Print it, or use it as an assertion's message.

    It is a string, its own text, because pytest cuts any other kind of message short.

    Attributes:
        name: The name of the loss.
        findings: Errors first, then warnings, then notes.
        skipped: The probes that could not run.
        passed: The codes whose probes all ran and found nothing.
        ignored: The codes silenced by `ignore`.
        ran: Whether the loss ran on the given inputs at all.
    """

    name: str
    findings: list[Finding]
    skipped: list[Skipped]
    passed: list[str]
    ignored: list[str]
    ran: bool

    def __new__(
        cls,
        name: str,
        findings: list[Finding],
        skipped: list[Skipped],
        ignored: Sequence[str] = (),
        ran: bool = True,
    ) -> "CheckReport":
        seen = {item.code for item in findings} | {item.code for item in skipped} | {*ignored}
        passed = [code for code in CODES if code not in seen]
        report = super().__new__(cls, _render(name, findings, skipped, passed, ignored))
        report.name, report.findings, report.skipped = name, findings, skipped
        report.passed, report.ignored, report.ran = passed, list(ignored), ran
        return report

    @property
    def ok(self) -> bool:
        """Whether there is no error, and no probe crashed. Warnings and notes do not count."""
        return not self.errors and not any(item.crashed for item in self.skipped)

    @property
    def errors(self) -> list[Finding]:
        """The findings of severity `"error"`."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        """The findings of severity `"warning"`."""
        return [finding for finding in self.findings if finding.severity == "warning"]

    def ignore(self, *codes: str) -> "CheckReport":
        """Return a copy of the report without the findings of these codes.

        The error of a loss that did not run at all stays, whatever its code.

        Args:
            *codes: The codes to silence, such as `"host-sync"`.

        Raises:
            ValueError: If a code is unknown.
        """
        if unknown := [code for code in codes if code not in CODES]:
            raise ValueError(f"Unknown code {unknown[0]!r}. Choose from: {', '.join(CODES)}.")
        findings = [item for item in self.findings if item.code not in codes or not self.ran]
        skipped = [item for item in self.skipped if item.code not in codes]
        ignored = list(dict.fromkeys((*self.ignored, *codes)))
        return CheckReport(self.name, findings, skipped, ignored, self.ran)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for `json.dumps`."""
        findings, skipped = (list(map(asdict, items)) for items in (self.findings, self.skipped))
        return {"ok": self.ok, **vars(self), "findings": findings, "skipped": skipped}

    def __bool__(self) -> bool:
        # Otherwise `assert check(...)` would pass for every loss.
        return self.ok

    def __contains__(self, text: object) -> bool:
        # Every code appears in the text, if only as passed, so a code asks for a finding.
        if text in CODES:
            return any(finding.code == text for finding in self.findings)
        return str(text) in str(self)

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckReport, (self.name, self.findings, self.skipped, self.ignored, self.ran)


def _render(
    name: str,
    findings: list[Finding],
    skipped: list[Skipped],
    passed: list[str],
    ignored: Sequence[str],
) -> str:
    counts = {kind: sum(item.severity == kind for item in findings) for kind in SEVERITIES}
    tally = ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items())
    footer = [_wrap("passed:  ", ", ".join(passed))] if passed else []
    by_reason: dict[str, list[str]] = {}
    for item in skipped:
        probe = f"{item.code} ({item.probe})" if item.probe else item.code
        by_reason.setdefault(item.reason, []).append(probe)
    footer += [_wrap("skipped: ", f"{', '.join(p)}: {why}") for why, p in by_reason.items()]
    if ignored:
        footer.append(_wrap("ignored: ", ", ".join(ignored)))
    verdict = "INCOMPLETE" if any(item.crashed for item in skipped) else "ok"
    heading = f"{name}: {'FAILED' if counts['error'] else verdict} ({tally})"
    return "\n\n".join([heading, *map(str, findings), "\n".join(footer)]).rstrip()


def finding(
    code: str, severity: Severity, message: str, fix: str, place: Place | None, input: str = GIVEN
) -> Finding:
    return Finding(code, severity, message, fix, input, *(place or (None, None)))


def describe(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    text = str(error).strip().partition("\n")[0]
    return textwrap.shorten(f"{type(error).__name__}: {text}", 240).rstrip(":. ")


def _wrap(label: str, text: str, indent: int | None = None) -> str:
    return textwrap.fill(
        text,
        width=96,
        initial_indent=label,
        subsequent_indent=" " * (indent or len(label)),
        break_on_hyphens=False,
        break_long_words=False,
    )
