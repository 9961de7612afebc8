# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A simulated fleet behind the real plan and judges. It proves their logic and their scaling, and no hardware."""

import collections
import random
from dataclasses import dataclass, field

from seatrial.acceptance.checks import (
    PROCEDURES,
    checkpoint,
    collectives,
    compute,
    copies,
    fabric,
    parity,
    patterns,
    placement,
    training,
)
from seatrial.acceptance.crew import Outcome
from seatrial.acceptance.health.record import Health, Watched
from seatrial.acceptance.orders import Seat
from seatrial.acceptance.plan import make_plan
from seatrial.acceptance.rounds import Carried
from seatrial.acceptance.stages import run_stages
from seatrial.acceptance.stations import Station
from seatrial.acceptance.trial import Stage, Trial, fleet_of
from seatrial.base.errors import Failure
from seatrial.cluster.ports import Nic
from seatrial.results.result import Result
from seatrial.spec.floors import Floors

H100 = "NVIDIA H100 80GB HBM3"
HOSTS_ON_A_SWITCH = 16
# Assumed, in seconds: importing torch and the survey; a context and a communicator; a check of fixed size.
START_UP, JOIN, JOIN_PER_RANK, SMALL_CHECK = 45, 6, 0.005, 4


@dataclass
class Fleet:
    """`spread` is how healthy parts differ for good, and `noise` how one window or message differs from the next."""

    count: int
    per_node: int = 8
    seed: int = 0
    spread: float = 0.015
    noise: float = 0.05
    slow_devices: dict = field(default_factory=dict)
    hot_devices: dict = field(default_factory=dict)
    wrong_devices: set = field(default_factory=set)
    slow_nics: dict = field(default_factory=dict)
    lossy_nics: set = field(default_factory=set)
    corrupting_nics: set = field(default_factory=set)
    slow_links: dict = field(default_factory=dict)
    lagging_links: set = field(default_factory=set)
    busy_hosts: set = field(default_factory=set)
    """Their ranks wait for a core at every message."""
    stalled_hosts: dict = field(default_factory=dict)
    """The share of a stream's time that their ranks wait for a core. Its rate is planted apart."""
    hanging_links: set = field(default_factory=set)
    uplinks: dict = field(default_factory=dict)
    """The share of its hosts' rate that a switch's uplink carries."""
    device: str = "cuda"
    device_names: dict = field(default_factory=dict)
    everywhere: float = 1.0
    dies: tuple | None = None
    """A host, and when."""

    def __post_init__(self):
        self.names = [f"n{number:04}" for number in range(self.count)]
        self.lost, self.clock, self.rounds = {}, float(START_UP), 0
        self._dice, self._group_of = random.Random(self.seed), {}
        self._luck = collections.defaultdict(lambda: self._dice.gauss(1, self.spread))
        self.on_a_switch = min(HOSTS_ON_A_SWITCH, -(-self.count // 2))

    @property
    def hosts(self):
        return [host for host in self.names if host not in self.lost]

    def now(self):
        return self.clock

    def contact(self, seat):
        return seat.host, 1

    def switch(self, host):
        return int(host[1:]) // self.on_a_switch

    def accept(self, budget=600, only=None, contract=Floors(), plan=None):  # noqa: B008
        stations = {host: self._station((Seat(host),), None) for host in self.names}
        plan = plan or make_plan(
            fleet_of(self.count, self.per_node, stations[self.names[0]]), budget - START_UP, START_UP
        )
        seats = {Seat(host, rank): stations[host] for host in self.names for rank in range(self.per_node)}
        trial = Trial(self, seats, plan, 100, contract, end=budget)
        chosen = [
            each
            for each in PROCEDURES.values()
            if each.stage is not Stage.LAUNCHES and each.name in (only or PROCEDURES)
        ]
        return Result("accept", list(run_stages(trial, chosen, set(), lambda _name: None)))

    def run(self, work, limit):
        order = work[0][1]
        new = [seats for seats, _ in work if any(self._group_of.get(seat) != seats for seat in (seats[0], seats[-1]))]
        self._group_of.update((seat, seats) for seats in new for seat in seats)
        took = None if order.probe == "health" else getattr(order, "seconds", None)
        took = (
            {"copies": 0.3, "station": 0.1, "fabric": 0.1, "health": 1}.get(order.probe, SMALL_CHECK)
            if took is None
            else took + 0.2
        )
        took += max((JOIN + JOIN_PER_RANK * len(seats) for seats in new), default=0)
        if self.dies and self.clock + took > self.dies[1]:
            self.lost[self.dies[0]] = "vanished"
        if order.probe == "stream":
            self.rounds += order.sender is None
            self._crossing = collections.Counter(
                self.switch(seat.host) for seats, _ in work if self.uplinks and self._crosses(seats) for seat in seats
            )
        outcomes = [self._outcome(seats, each, took > limit) for seats, each in work]
        self.clock += limit if any(each.overdue for each in outcomes) else took
        return outcomes

    def _outcome(self, seats, order, is_late):
        if self.lost and (gone := [seat.host for seat in seats if seat.host in self.lost]):
            return Outcome(seats, failure=Failure("vanished", kind="lost", hosts=gone))
        if is_late or (order.probe == "stream" and (seats[0].host, seats[1].host) in self.hanging_links):
            return Outcome(seats, failure=Failure("it did not finish", kind="hang"), overdue=True)
        answer = getattr(self, f"_{order.probe}")(seats, order)
        return Outcome(seats, answer if order.probe == "stream" else [answer] * len(seats))

    def _noisy(self, level, count):
        return [level * self._dice.gauss(1, self.noise) for _ in range(count)]

    def _crosses(self, seats):
        return self.switch(seats[0].host) != self.switch(seats[1].host)

    def _station(self, seats, _order):
        nics = [Nic(f"mlx5_{n}", "15b3:1021", 50.0, True, errors={"symbol_error": 7}) for n in range(self.per_node)]
        host = seats[0].host
        return Station(
            self.device,
            self.device_names.get(host, H100),
            pcie_rate=64.0,
            memory=80 << 30,
            nics=nics,
            switch=f"s{self.switch(host):03}",
        )

    def _load(self, seats, order):
        (seat,) = seats
        speed = 650 * self.everywhere * self._luck[seat, "device"] * self.slow_devices.get(seat, 1)
        windows = self._noisy(speed, order.windows)
        windows[order.windows // 2 :] = [each * self.hot_devices.get(seat, 1) for each in windows[order.windows // 2 :]]
        work = compute.Work("bf16", 9000, int(seat in self.wrong_devices), "x", 2e-3)
        return compute.Loaded({"the bf16 product": work}, {"bf16 TFLOP/s": windows}, max(windows))

    def _stream(self, seats, order):
        hosts = tuple(sorted(seat.host for seat in seats))
        if order.sender is None:
            queued = [0.08 * (seat.host in self.busy_hosts) for seat in seats]
            delay = (0.005 if hosts in self.lagging_links else 1e-5) + sum(queued) / 2 / 20
            return [Carried(delays=[delay] * 20, queued=each) for each in queued]
        source, target = seats[order.sender], seats[1 - order.sender]
        share = min(self._luck[seat, "NIC"] * self.slow_nics.get(seat, 1) for seat in seats) * self.slow_links.get(
            hosts, 1
        )
        for switch in map(self.switch, hosts) if self.uplinks and self._crosses(seats) else ():
            share = min(share, self.uplinks.get(switch, 1) * self.on_a_switch * self.per_node / self._crossing[switch])
        rates = self._noisy(46 * self.everywhere * share, 8)
        sent = Carried(segments=10**5, resent=3000 * (target in self.lossy_nics), **self._times(source, order))
        got = Carried(rates, sum(rates) / len(rates), int(source in self.corrupting_nics), **self._times(target, order))
        return [got, sent] if order.sender else [sent, got]

    def _times(self, seat, order):
        return {"seconds": order.seconds, "queued": order.seconds * self.stalled_hosts.get(seat.host, 0)}

    def _copies(self, seats, _order):
        level = 52 * self._luck[seats[0], "PCIe"]
        return copies.Copied(self._noisy(level, 10), self._noisy(level, 10), 0)

    def _collectives(self, seats, order):
        level = 350e9 * self._luck[seats[0].host, "NVLink"]
        return [
            collectives.Timing(operation, size, self._noisy(1.75 * size / level, order.repeats))
            for operation in order.operations
            for size in order.sizes
        ]

    def _reach(self, *_):
        return {}

    def _health(self, *_):
        return Watched(*[Health("NVML")] * 2)

    def _patterns(self, *_):
        return patterns.Covered(1 << 36, 0)

    def _fabric(self, *_):
        return fabric.Transport("IB", "InfiniBand")

    def _placement(self, *_):
        return placement.Placed([], 1e-6, 1e-6)

    def _parity(self, *_):
        return [parity.Compared(4.8, 4.8, 1e-6, "norm.weight", {})] * 3

    def _training(self, *_):
        return training.Trained(10**9, [10.0, 9.0], 4e4, 0.4, "simulated peak")

    def _checkpoint(self, *_):
        return checkpoint.Stored(1 << 29, 1.0, 1.0, True, [])
