# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What an acceptance leaves: its result, JUnit, the good hosts, and a certificate to print and sign."""

from pathlib import Path

from seatrial.base.files import write_atomically
from seatrial.results.certificate.page import certificate
from seatrial.results.junit import junit_xml
from seatrial.results.result import Result
from seatrial.results.seal import seal

__all__ = ["certificate", "write_verdict"]


def write_verdict(result: Result, folder: Path) -> None:
    """Only an acceptance has good hosts and a certificate."""
    seal(result)
    write_atomically(folder / "result.json", result.to_json())
    write_atomically(folder / "junit.xml", junit_xml(result))
    if result.case == "accept":
        write_atomically(folder / "good-hosts.txt", "".join(f"{host}\n" for host in result.summary["good_hosts"]))
        write_atomically(folder / "certificate.html", certificate(result))
