# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""An acceptance in one screen, or in one line."""

from pathlib import Path

from seatrial.base.console import print_table, printable, say, some
from seatrial.base.secrets import redact
from seatrial.results.findings import findings_of
from seatrial.results.result import FAIL, PASS, WARN, Result

_MOST_FINDINGS = 6
_LONGEST_REASON = 200
_HEADLINES = {
    "bf16 TFLOP/s": "bf16 {:.3g} TFLOP/s a rank",
    "fp32 TFLOP/s": "fp32 {:.3g} TFLOP/s a rank",
    "median GB/s": "links {:.3g} GB/s",
    "busbw GB/s": "all-reduce {:.3g} GB/s",
    "tokens/s": "{:,.0f} tokens/s",
    "MFU": "MFU {:.1%}",
    "save GB/s": "checkpoints {:.3g} GB/s",
}


def show_acceptance(result: Result, folder: Path) -> None:
    problems = [
        (check.status, check.name, redact(text))
        for status in (FAIL, WARN)
        for check in result.checks
        if check.status == status
        for text in list(map(str, findings_of(check))) or [check.detail]
    ]
    more = len(problems) - _MOST_FINDINGS
    rows = problems[:_MOST_FINDINGS] + [("", "", f"and {more} more, in the certificate")] * (more > 0)
    if passed := [check.name for check in result.checks if check.status == PASS]:
        rows.append((PASS, f"{len(passed)} checks", ", ".join(passed)))
    print_table(("status", "check", "detail"), rows)
    if speeds := headline_speeds(result):
        say(f"Speeds: {speeds}")
    if "changes" in result.summary:
        say(f"Changed since the baseline: {len(result.summary['changes'])} figures and settings, in the certificate")
    say(f"{standing(result)} Certificate: {folder / 'certificate.html'}")
    result.show_verdict(folder)


def headline_speeds(result: Result) -> str:
    speeds = {name: speed for check in result.checks for name, speed in check.speeds.items()}
    return "; ".join(form.format(speeds[name]) for name, form in _HEADLINES.items() if name in speeds)


def standing(result: Result) -> str:
    """What can be said of the hosts that nothing names."""
    good, suspects = result.summary.get("good_hosts", []), result.suspects()
    hosts = f"{len(good)} hosts pass" if len(good) > 1 else "host passes"
    if not good:
        return "No host is known to be good."
    if not result.summary["good_hosts_pass"]:
        return f"{len(good)} of the hosts have no fault of their own, but do not pass as a cluster."
    return f"The other {hosts}." if suspects else f"All {hosts}." if len(good) > 1 else "The host passes."


def drain_reason(result: Result) -> str:
    failed = [check for check in result.checks if check.status == FAIL]
    if not failed:
        warned = [check.name for check in result.checks if check.status == WARN]
        return f"seatrial: {result.verdict}" + (f", with warnings: {some(warned)}" if warned else "")
    others = f" (also: {some(check.name for check in failed[1:])})" if failed[1:] else ""
    detail = " ".join(printable(redact(failed[0].detail)).split())
    return f"seatrial: FAIL {failed[0].name}: {detail}"[: _LONGEST_REASON - len(others)] + others
