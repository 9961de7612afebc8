# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A result as JUnit XML, for CI systems."""

from xml.etree import ElementTree

from seatrial.base.console import printable
from seatrial.protocol import Kind
from seatrial.results.result import FAIL, PASS, SKIP, Check, Result


def junit_xml(result: Result) -> bytes:
    """Any verdict but a pass has a failure, since a CI system looks at nothing else."""
    cases = [(check.name, check.status, _detail(check)) for check in result.checks]
    cases += [("partial", SKIP, part) for part in result.summary.get("partial", ())]
    if result.verdict not in (PASS, FAIL):
        lapses = [check for check in result.checks if check.is_required or check.name == Kind.INTERRUPTED.value]
        cases.append(("complete", FAIL, f"{result.verdict}: " + "; ".join(map(_detail, lapses))))
    statuses = [status for _, status, _ in cases]
    counts = {"tests": len(statuses), "failures": statuses.count(FAIL), "skipped": statuses.count(SKIP), "errors": 0}
    suite = ElementTree.Element(
        "testsuite", {key: str(count) for key, count in counts.items()}, name=f"seatrial {result.case}"
    )
    for name, status, detail in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=f"seatrial.{result.case}", name=printable(name))
        if status == FAIL:  # GitLab reads only the text, and others only the message.
            ElementTree.SubElement(case, "failure", message=printable(detail)).text = printable(detail)
        elif status == SKIP:
            ElementTree.SubElement(case, "skipped", message=printable(detail))
        else:
            ElementTree.SubElement(case, "system-out").text = f"{status}: {printable(detail)}"
    return bytes(ElementTree.tostring(suite, "utf-8", xml_declaration=True))


def _detail(check: Check) -> str:
    return check.detail + (f" (hosts: {','.join(check.hosts)})" if check.hosts else "")
