"""Whether a change in success is more than the noise between runs of the same agent.

Each case is compared only with itself. If the agent has not changed, which of a case's runs were
"before" and which "after" is arbitrary, so the passes that fall after are hypergeometric. Adding
those up over the cases is the exact Cochran-Mantel-Haenszel test, and with one run a side it is
McNemar's. A case that always passes or always fails has no weight, however often it is repeated.
"""

from collections.abc import Sequence
from math import comb
from typing import NamedTuple

from ringi.evals.report import Verdict

# Three ways to be called worse. An unchanged agent meets any of them less than 5% of the time.
TOTAL_LEVEL = 0.02
CASE_LEVEL = 0.01
STEADY_RUNS = 3
"""With this many runs a side, chance flips a case and leaves all steady under 1.7% of the time."""


class Pair(NamedTuple):
    """One case's passes and runs."""

    passed_before: int
    runs_before: int
    passed_after: int
    runs_after: int

    @property
    def gain(self) -> float:
        return self.passed_after / self.runs_after - self.passed_before / self.runs_before

    @property
    def steady(self) -> bool:
        return not (self.passed_before % self.runs_before or self.passed_after % self.runs_after)

    @property
    def mixed(self) -> bool:
        return 0 < self.passed_before + self.passed_after < self.runs_before + self.runs_after

    def reversed(self) -> "Pair":
        return Pair(*self[2:], *self[:2])


def p_worse(pairs: Sequence[Pair]) -> float:
    """The chance that an unchanged agent would have so few of these passes in its later runs."""
    chances, observed = [1.0], 0
    for pair in filter(lambda pair: pair.mixed, pairs):
        passes, runs = pair.passed_before + pair.passed_after, pair.runs_before + pair.runs_after
        summed = [0.0] * (len(chances) + pair.runs_after)
        for k in range(min(passes, pair.runs_after) + 1):
            ways = comb(passes, k) * comb(runs - passes, pair.runs_after - k)
            if chance := ways / comb(runs, pair.runs_after):
                for total, earlier in enumerate(chances):
                    summed[total + k] += earlier * chance
        chances, observed = summed, observed + pair.passed_after
    return min(1.0, sum(chances[: observed + 1]))


def judge(pairs: Sequence[Pair], *, deterministic: bool = False) -> tuple[Verdict, str]:
    """`deterministic` says that the model is known to have no noise, as a stand-in has none."""
    steady = all(pair.steady for pair in pairs)
    fewest = min(min(pair.runs_before, pair.runs_after) for pair in pairs)
    noiseless = steady and (deterministic or fewest >= STEADY_RUNS)
    if why := _beyond_noise(pairs, noiseless):
        return "worse", f"Worse, by more than the noise: {why}."
    if why := _beyond_noise([pair.reversed() for pair in pairs], noiseless):
        return "better", f"Better, by more than the noise: {why}."
    if not any(pair.gain for pair in pairs):
        return "same", "No case's success changed."
    gain = sum(pair.gain for pair in pairs)
    if steady and gain < 0:
        return "unclear", (
            "Fewer cases pass, and there are too few runs to tell that from noise. "
            f"Make both reports with --repeat {STEADY_RUNS}."
        )
    p = p_worse(pairs if gain <= 0 else [pair.reversed() for pair in pairs])
    return "same", f"The difference is within the noise (p = {p:.2g})."


def _beyond_noise(pairs: Sequence[Pair], noiseless: bool) -> str | None:
    if (p := p_worse(pairs)) <= TOTAL_LEVEL:
        return f"over all cases, p = {p:.2g}"
    # Gains elsewhere must not hide one broken case. Bonferroni's correction pays for looking.
    mixed = [pair for pair in pairs if pair.mixed]
    if mixed and (p := len(mixed) * min(p_worse([pair]) for pair in mixed)) <= CASE_LEVEL:
        return f"in one case alone, p = {p:.2g}"
    if noiseless and any(pair.gain < 0 for pair in pairs):
        return "nothing varies between runs, so every case that changed counts"
    return None
