"""Choosing among candidates with few measurements, and fewer trainings. The caller does both."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from .candidates import Candidate, Ladder

FINALISTS = 2
AIM = 0.85  # of the loss that is allowed; the rest is for the difference between two texts
WORTH = 1.05  # a candidate must differ from another by this factor in bytes to be worth training or confirming too
Kept = Callable[[Candidate, str], float]  # the share that a candidate keeps on a measure


class Recovery(NamedTuple):
    """What training does to a loss, which is minus the logarithm of the share kept."""

    left: float
    added: float = 0.0

    @classmethod
    def between(cls, untrained: float, trained: float) -> "Recovery":
        was, now = _loss(untrained), _loss(trained)
        return cls(now / was) if now < was else cls(1.0, now - was)

    def after(self, kept: float) -> float:
        return math.exp(-self.left * _loss(kept) - self.added)


def _loss(kept: float) -> float:
    return -math.log(min(max(kept, 1e-300), 1))


class Search:
    """It takes quality to rise along each ladder. `recovery` names the measures, cheapest first, each with a guess.

    The first measurement of a trained candidate is what trains it, and corrects the guesses.
    """

    def __init__(
        self, ladders: Sequence[Ladder], recovery: Mapping[str, Recovery], measure: Kept, finalists: int
    ) -> None:
        self.ladders, self.recovery, self.measure, self.finalists = ladders, dict(recovery), measure, finalists
        self.measures = list(recovery)  # the one that failed last comes first
        self.known: dict[Candidate, dict[str, float]] = {}
        self.tops = list(dict.fromkeys(ladder[-1] for ladder in ladders))

    def smallest(self, keep: float) -> Iterator[Candidate]:
        """Candidates to confirm until one holds: the smallest, one with half its loss, and the plain cache.

        If none keeps the share, only the nearest.
        """
        plain = [each for each in self.tops if each.is_plain and self.failing(each, self.kept, keep) is None]
        last = max(plain, key=lambda each: each.bytes, default=None)
        first = self._smallest(keep, 0, math.inf)
        if first is None:
            yield self._best([*self.tops, *self._trained()], self.kept)
            return
        yield first
        if safer := self._smallest(math.sqrt(keep), first.bytes * WORTH, last.bytes / WORTH if last else math.inf):
            yield safer
        if last and last not in (first, safer):
            yield last

    def best(self) -> Candidate:
        """Of the largest on each ladder, the one whose lowest share is highest."""
        while self.finalists and not self._is_trained(hopeful := self._best(self.tops, self._hoped)):
            self._train(hopeful)
        return self._best([*self._trained(), *self.tops], self.kept)

    def kept(self, candidate: Candidate, measure: str) -> float:
        found = self.known.setdefault(candidate, {})
        if measure not in found:
            found[measure] = self.measure(candidate, measure)
        return found[measure]

    def _hoped(self, candidate: Candidate, measure: str) -> float:
        """Once it is trained."""
        if self._is_trained(candidate):
            return self.kept(candidate._replace(trained=True), measure)
        return self.recovery[measure].after(self.kept(candidate, measure))

    def _is_trained(self, candidate: Candidate) -> bool:
        return candidate._replace(trained=True) in self.known

    def _trained(self) -> list[Candidate]:
        return [each for each in self.known if each.trained]

    def _train(self, candidate: Candidate) -> None:
        self.finalists -= 1
        before = [self.kept(candidate, measure) for measure in self.measures]
        after = [self.kept(candidate._replace(trained=True), measure) for measure in self.measures]
        self.recovery = dict(zip(self.measures, map(Recovery.between, before, after), strict=True))

    def _smallest(self, least: float, above: float, below: float) -> Candidate | None:
        """It aims a little higher than `least`, and then takes whatever has been shown to keep that."""

        def shown() -> Candidate | None:
            whole = ((each, found) for each, found in self.known.items() if len(found) == len(self.measures))
            good = (each for each, found in whole if above < each.bytes <= below and min(found.values()) >= least)
            return min(good, key=lambda each: (each.bytes, each.trained), default=None)

        def lowest(estimate: Kept) -> Candidate | None:
            return self._lowest(estimate, least**AIM, above, best.bytes / WORTH if (best := shown()) else below)

        def finalist() -> Candidate | None:
            """If the guesses promise nothing, the next rung down shows what training really does."""
            hopeful, best = lowest(self._hoped), shown()
            if not best or (hopeful and hopeful.bytes < best.bytes):
                return hopeful
            ladder = [] if self._trained() else next(ladder for ladder in self.ladders if best in ladder)
            return next((each for each in reversed(ladder) if above < each.bytes <= best.bytes / WORTH), None)

        while self.finalists and (found := finalist()) and not self._is_trained(found):
            self._train(found)
        lowest(self.kept)
        return shown()

    def _lowest(self, estimate: Kept, least: float, above: float, below: float) -> Candidate | None:
        """A ladder whose largest useful rung fails is left after one measurement."""
        best = None
        for ladder in self.ladders:
            if found := self._climb([each for each in ladder if above < each.bytes], estimate, least, below):
                best, below = found, found.bytes - 1
        return best

    def _climb(self, rungs: Ladder, estimate: Kept, least: float, below: float) -> Candidate | None:
        """Bisects on one measure, and takes the others only where that one holds.

        Windowed heads are exact, so the middle of a ladder may hold where its plain rounded cache does not.
        """

        def holds(candidate: Candidate, measure: str) -> bool:
            return estimate(candidate, measure) >= least

        for measure in self.measures:  # a failure rules out the rungs under it, unless one of those has held
            seen = [each for each in rungs if measure in self.known.get(each, ()) and not each.is_plain]
            held = min((each.bytes for each in seen if holds(each, measure)), default=math.inf)
            failed = max((each.bytes for each in seen if each.bytes < held), default=0)
            rungs = [each for each in rungs if each.bytes > failed]
        rungs = [each for each in rungs if each.bytes <= below]
        while rungs:
            measure, last = self.measures[0], len(rungs) - 1
            seen_at = [index for index, each in enumerate(rungs) if measure in self.known.get(each, ())]
            ends = [*seen_at, last, *[last // 2] * rungs[last].is_plain]
            if (end := next((index for index in ends if holds(rungs[index], measure)), None)) is None:
                return None
            at = bisect.bisect_left(rungs, True, hi=end, key=partial(holds, measure=measure))
            if self.failing(rungs[at], estimate, least) is None:
                return rungs[at]
            rungs = rungs[at + 1 :]
        return None

    def failing(self, candidate: Candidate, estimate: Kept, least: float) -> str | None:
        found = next((measure for measure in self.measures if estimate(candidate, measure) < least), None)
        self.measures.sort(key=lambda measure: measure != found)
        return found

    def _best(self, candidates: Sequence[Candidate], estimate: Kept) -> Candidate:
        best, score = candidates[0], -1.0
        for each in candidates:
            if self.failing(each, estimate, math.nextafter(score, math.inf)) is None:
                best, score = each, min(estimate(each, measure) for measure in self.measures)
        return best
