"""What a check found, and how that is shown."""

import linecache
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from setpoint.checks.running._blame import Place

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CHECK_CODES: tuple[str, ...] = ("broadcast", "no-gradient", "wrong-gradient", "activation")
CHECK_CODES += ("nonfinite", "exception", "mask-leak", "half-precision", "device", "mutation")
CODES = (*CHECK_CODES, "differs")
# Nothing reports these, but tests that were written for 0.3 pass them to `ignore`.
RETIRED_CODES = ("wrong-optimum", "python-loop", "host-sync", "batch-dependence")
GIVEN = "the given inputs"
Findings = Iterator["Finding | Skipped"]
NO_FIX = "Nothing, if that is what you meant."


@dataclass(frozen=True)
class Finding:
    """One fault or property of a loss, with the `input` that shows it.

    `code` is its kind, such as `"nonfinite"`, and `severity` is `"error"`, `"warning"` or `"note"`.
    `file` and `line` are None where the cause cannot be traced.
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
            source = linecache.getline(self.file, self.line).strip()
            rows.append(f"  at:    {self.file}:{self.line}\n         {source}".rstrip())
        return "\n".join([*rows, _wrap("  fix:   ", self.fix)])


@dataclass(frozen=True)
class Skipped:
    """A probe for `code` that could not run, and so proves nothing.

    `reason` says why, and what to pass so that it does. `crashed` means that the checker itself
    failed, which makes the report not `ok`.
    """

    code: str
    probe: str
    reason: str
    crashed: bool = False


class CheckReport(str):
    """The result of `check` or `compare`. Print it, or use it as an assertion's message.

    It is a string, its own text, because pytest cuts any other kind of message short.

    Attributes:
        name: The name of the loss.
        findings: Errors first, then warnings, then notes.
        errors: The findings of severity `"error"`.
        warnings: The findings of severity `"warning"`.
        ok: Whether there is no error, and no probe crashed.
        skipped: The probes that could not run.
        passed: The codes whose probes all ran and found nothing.
        ignored: The codes silenced by `ignore`.
        ran: Whether the loss ran on the given inputs at all.
    """

    name: str
    findings: list[Finding]
    errors: list[Finding]
    warnings: list[Finding]
    ok: bool
    skipped: list[Skipped]
    passed: list[str]
    ignored: list[str]
    ran: bool
    _codes: Sequence[str]  # Those that were looked for.

    def __new__(
        cls,
        name: str,
        findings: list[Finding],
        skipped: list[Skipped],
        ignored: Sequence[str] = (),
        ran: bool = True,
        codes: Sequence[str] = CHECK_CODES,
    ) -> "CheckReport":
        seen = {item.code for item in findings} | {item.code for item in skipped} | {*ignored}
        passed = [code for code in codes if code not in seen]
        groups = {kind: [f for f in findings if f.severity == kind] for kind in SEVERITIES}
        crash = any(item.crashed for item in skipped)
        states = {"FAILED": groups["error"], "INCOMPLETE": crash, "CAUTION": groups["warning"]}
        verdict = next((word for word, applies in states.items() if applies), "ok")
        tally = ", ".join(f"{len(g)} {kind}{'s' * (len(g) != 1)}" for kind, g in groups.items())
        parts = [f"{name}: {verdict} ({tally})", *findings, _footer(passed, skipped, ignored)]
        report = super().__new__(cls, "\n\n".join(map(str, parts)).rstrip())
        report.name, report.findings, report.skipped = name, findings, skipped
        report.errors, report.warnings = groups["error"], groups["warning"]
        report.ok, report.ran = not (groups["error"] or crash), ran
        report.passed, report.ignored, report._codes = passed, [*ignored], codes
        return report

    def ignore(self, *codes: str) -> "CheckReport":
        """Return a copy without these codes. The error of a loss that did not run at all stays."""
        if unknown := [code for code in codes if code not in (*CODES, *RETIRED_CODES)]:
            raise ValueError(f"Unknown code {unknown[0]!r}. Choose from: {', '.join(CODES)}.")
        findings = [item for item in self.findings if item.code not in codes or not self.ran]
        skipped = [item for item in self.skipped if item.code not in codes]
        ignored = list(dict.fromkeys((*self.ignored, *codes)))
        return CheckReport(self.name, findings, skipped, ignored, self.ran, self._codes)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for `json.dumps`."""
        plain = {key: getattr(self, key) for key in ("ok", "name", "passed", "ignored", "ran")}
        return plain | {key: [*map(asdict, getattr(self, key))] for key in ("findings", "skipped")}

    def __bool__(self) -> bool:
        # Otherwise `assert check(...)` would pass for every loss.
        return self.ok

    def __contains__(self, text: object) -> bool:
        # Every code appears in the text, if only as passed, so a code asks for a finding.
        found = any(item.code == text for item in self.findings)
        return found if text in CODES else str(text) in str(self)

    __repr__ = str.__str__

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, self.findings, self.skipped, self.ignored, self.ran, self._codes


def _footer(passed: list[str], skipped: list[Skipped], ignored: Sequence[str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for item in skipped:
        probe = f"{item.code} ({item.probe})" if item.probe else item.code
        by_reason.setdefault(item.reason, []).append(probe)
    skips = [("skipped: ", f"{', '.join(probes)}: {why}") for why, probes in by_reason.items()]
    rows = [("passed:  ", ", ".join(passed)), *skips, ("ignored: ", ", ".join(ignored))]
    return "\n".join(_wrap(label, text) for label, text in rows if text)


def finding(
    severity: Severity, message: str, fix: str, at: Place | None = None, input: str = GIVEN
) -> Finding:
    """A probe's finding. `check` adds the probe's code, and the loss's first line if need be."""
    return Finding("", severity, message, fix, input, *(at or (None, None)))


def rank(item: Any) -> int:
    return SEVERITIES.index(item.severity)


def describe(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    text = str(error).strip().partition("\n")[0]
    return textwrap.shorten(f"{type(error).__name__}: {text}", 240).rstrip(":. ")


def _wrap(label: str, text: str, indent: int | None = None) -> str:
    wrapper = textwrap.TextWrapper(96, label, " " * (indent or len(label)))
    wrapper.break_on_hyphens = wrapper.break_long_words = False
    return wrapper.fill(text)
