# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Has pairs of ranks measure the path between them, all the pairs of a round at once."""

import bisect
import collections
from collections.abc import Iterable, Sequence

import msgspec

from seatrial.acceptance.orders import Order, Seat
from seatrial.acceptance.paths import Flow, Meeting
from seatrial.acceptance.peers import Sample
from seatrial.acceptance.trial import Trial
from seatrial.protocol import Kind

SeatPair = tuple[Seat, Seat]
_SECONDS_FOR_A_HANG = 6.0


class Carried(msgspec.Struct, frozen=True):
    rates: list[float] = []
    """GB/s of each large message, as its receiver timed it."""
    rate: float = 0.0
    """Of all of them together."""
    wrong: int = 0
    segments: int = 0
    resent: int = 0
    delays: list[float] = []
    """Half of each round trip."""
    queued: float = 0.0
    """Seconds that this end waited for a core, over all of the trips or the whole stream."""
    seconds: float = 0.0
    """That the stream took."""


class Stream(Order[Carried], frozen=True):
    probe = "stream"
    answer = Carried
    sender: int | None
    """None: small messages, there and back."""
    seconds: float = 0.0


def meet(trial: Trial, pairs: Sequence[SeatPair]) -> list[Meeting]:
    """Joining comes first and apart, so that all streams start together and load the switches at once."""
    meetings = {pair: Meeting(pair, []) for pair in pairs if not any(seat.host in trial.crew.lost for seat in pair)}
    fleet, seconds = trial.fleet, trial.plan.stream_seconds
    patience = trial.patience if trial.plan.is_quick else _SECONDS_FOR_A_HANG + 3 * fleet.join_pair

    def exchange(order: Stream, chosen: Iterable[SeatPair]) -> list[tuple[Meeting, list[Carried]]]:
        work = [(pair, order) for pair in chosen if not meetings[pair].failure]
        answered = []
        for (pair, _), outcome in zip(work, trial.run(work, order.seconds + patience), strict=True):
            if outcome.failure is None:
                answered.append((meetings[pair], outcome.answers))
            elif outcome.failure.kind is Kind.LOST:
                del meetings[pair]
            else:
                meetings[pair].failure = outcome.failure.message.partition("\n")[0][:600]
        return answered

    for meeting, (one, other) in exchange(Stream(None), list(meetings)):
        meeting.delay, meeting.wrong = min(one.delays), one.wrong + other.wrong
        meeting.delay_in_transit = (sum(one.delays) - (one.queued + other.queued) / 2) / len(one.delays)
    for turn in range(fleet.turns):
        for sender in (0, 1):
            in_turn = [pair for pair in meetings if pair[0].local_rank % fleet.turns == turn]
            for meeting, answers in exchange(Stream(sender, seconds), in_turn):
                sent, got = answers[sender], answers[1 - sender]
                rate = Sample(got.rate, Sample.mean_of(got.rates).noise)
                ends = meeting.seats[sender], meeting.seats[1 - sender]
                stalled = sum(each.queued / each.seconds for each in answers)
                meeting.flows.append(Flow(*ends, rate, got.wrong, sent.segments, sent.resent, stalled))
    return list(meetings.values())


def with_trusted_partners(
    suspects: Iterable[Seat], trusted: Iterable[Seat], met: set[SeatPair], place: dict[str, int]
) -> list[SeatPair]:
    """For each suspect the nearest free partner, which is likeliest to be on its switch; a new one for preference."""
    free: dict[int, list[tuple[int, Seat]]] = collections.defaultdict(list)
    for seat in sorted(trusted, key=lambda each: place[each.host]):
        free[seat.local_rank].append((place[seat.host], seat))
    pairs = []
    for suspect in suspects:
        candidates, own = free[suspect.local_rank], place[suspect.host]
        middle = bisect.bisect(candidates, (own, suspect))
        if near := candidates[max(0, middle - 4) : middle + 4]:
            chosen = min(near, key=lambda each: ((suspect, each[1]) in met, abs(each[0] - own)))
            candidates.remove(chosen)
            pairs.append((suspect, chosen[1]))
    return pairs


def packed(pairs: Iterable[SeatPair], most: int) -> list[list[SeatPair]]:
    """Into at most `most` rounds. Pairs that ran at once stay together, as far as they can, and so does their load."""
    rounds: list[list[SeatPair]] = [[] for _ in range(most)]
    busy: list[set[Seat]] = [set() for _ in range(most)]
    for pair in pairs:
        if (free := next((index for index in range(most) if busy[index].isdisjoint(pair)), None)) is not None:
            rounds[free].append(pair)
            busy[free].update(pair)
    return [each for each in rounds if each]
