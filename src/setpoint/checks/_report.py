"""What a check found, and how that is shown."""

import dataclasses
import linecache
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from setpoint.checks._place import Place

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CODES = (
    "no-gradient",
    "wrong-gradient",
    "nonfinite",
    "mask-leak",
    "broadcast",
    "half-precision",
    "device",
    "host-sync",
    "python-loop",
    "mutation",
    "batch-dependence",
)
GIVEN = "the given inputs"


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
    """

    code: str
    probe: str
    reason: str


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The result of `check`. Print it, or use it as an assertion's message.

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
    ignored: tuple[str, ...] = ()
    ran: bool = True

    @property
    def ok(self) -> bool:
        """Whether there is no error. Warnings and notes do not count."""
        return not self.errors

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
        return dataclasses.replace(
            self,
            findings=[item for item in self.findings if item.code not in codes or not self.ran],
            skipped=[item for item in self.skipped if item.code not in codes],
            passed=[code for code in self.passed if code not in codes],
            ignored=tuple(dict.fromkeys((*self.ignored, *codes))),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for `json.dumps`."""
        return {"ok": self.ok, **dataclasses.asdict(self), "ignored": list(self.ignored)}

    def __bool__(self) -> bool:
        # Otherwise `assert check(...)` would pass for every loss.
        return self.ok

    def __repr__(self) -> str:
        counts = [(sum(f.severity == kind for f in self.findings), kind) for kind in SEVERITIES]
        tally = ", ".join(f"{count} {kind}{'s' * (count != 1)}" for count, kind in counts)
        footer = [_wrap("passed:  ", ", ".join(self.passed))] if self.passed else []
        by_reason: dict[str, list[str]] = {}
        for item in self.skipped:
            probe = f"{item.code} ({item.probe})" if item.probe else item.code
            by_reason.setdefault(item.reason, []).append(probe)
        footer += [_wrap("skipped: ", f"{', '.join(p)}: {why}") for why, p in by_reason.items()]
        if self.ignored:
            footer.append(_wrap("ignored: ", ", ".join(self.ignored)))
        heading = f"{self.name}: {'ok' if self.ok else 'FAILED'} ({tally})"
        return "\n\n".join([heading, *map(str, self.findings), "\n".join(footer)]).rstrip()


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
