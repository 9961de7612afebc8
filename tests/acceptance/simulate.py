# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make simulate`: how often the judges are right about seeded, simulated fleets. It prints a table for the docs."""

import random
from dataclasses import dataclass

from seatrial.acceptance.orders import Seat
from tests.acceptance.fleet import Fleet

# The least fault, how healthy parts differ for good, and how one window differs from the next.
CONDITIONS = {"noisy": (0.2, 0.015, 0.05), "quiet": (0.1, 0.005, 0.01)}
FLEETS = {2: 400, 4: 400, 16: 200, 64: 60, 512: 8, 4096: 1}
JUDGES = ("compute", "links")


@dataclass
class Score:
    faults: int = 0
    named: int = 0
    passed_though_bad: int = 0
    innocents: int = 0
    false_alarms: int = 0


def plant(fleet, dice, least):
    """Up to half of the hosts get one fault each. Two hosts get none on a NIC: no third could tell whose it is."""
    victims = dice.sample(fleet.names, dice.randint(1, min(fleet.count // 2, 100)))
    for host in victims:
        seat, share = Seat(host, dice.randrange(fleet.per_node)), 1 - least * dice.choice((1, 1, 1.5, 3))
        kinds = ("slow_devices", "hot_devices", "wrong_devices", "slow_nics", "lossy_nics", "corrupting_nics")
        planted = getattr(fleet, dice.choice(kinds[: 3 if fleet.count == 2 else 6]))
        planted.update({seat: share})
    return set(victims)


def score(hosts, fleets, condition):
    least, spread, noise = CONDITIONS[condition]
    total = Score()
    for seed in range(fleets):
        total.false_alarms += Fleet(hosts, seed=seed, spread=spread, noise=noise).accept(only=JUDGES).verdict != "PASS"
        fleet = Fleet(hosts, seed=seed + fleets, spread=spread, noise=noise)
        guilty = plant(fleet, random.Random(seed), least)
        result = fleet.accept(only=JUDGES)
        total.faults += len(guilty)
        total.named += len(guilty & set(result.suspects()))
        total.innocents += len(set(result.suspects()) - guilty)
        total.passed_though_bad += result.verdict == "PASS"
    return total


def main():
    print(
        "| Hosts | Fleets | Faults | Named | Bad fleets that passed | Good hosts blamed | False alarms |\n"
        + "|---" * 7
        + "|"
    )
    for condition in CONDITIONS:
        for hosts, fleets in FLEETS.items():
            found = score(hosts, fleets, condition)
            cells = (f"{hosts:,}, {condition}", fleets, f"{found.faults:,}", f"{found.named / found.faults:.1%}")
            print(
                "|",
                " | ".join(map(str, (*cells, found.passed_though_bad, found.innocents, found.false_alarms))),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
