"""A report as one HTML page that needs no network and runs no script."""

from collections import Counter
from itertools import zip_longest
from math import ceil
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ringi.evals.measures import MEASURES, in_all, latency, path_of
from ringi.evals.report import Report, Trial
from ringi.evals.scoring import shown

BINS = 12
MAX_BARS = 14


class Bar(NamedTuple):
    label: str
    passed: int
    failed: int

    @property
    def runs(self) -> int:
        return self.passed + self.failed


def to_html(report: Report) -> str:
    pages = Environment(
        loader=PackageLoader("ringi.evals", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    trials = [trial for case in report.cases for trial in case.trials]
    return pages.get_template("page.html").render(
        report=report,
        cases=sorted(report.cases, key=lambda case: case.passes / len(case.trials)),
        measures=MEASURES,
        groups=_by_tag(report) or _by_ending(trials),
        tagged=any(case.tags for case in report.cases),
        latencies=_by_latency(trials),
        steps=_by_steps(trials),
        in_all=in_all,
        latency=latency,
        path_of=path_of,
        shown=shown,
        zip_longest=zip_longest,
    )


def _bars(labels: list[str], runs: list[tuple[str, Trial]]) -> list[Bar]:
    counts = Counter((label, trial.passed) for label, trial in runs)
    return [Bar(label, counts[label, True], counts[label, False]) for label in labels]


def _weakest_first(runs: list[tuple[str, Trial]]) -> list[Bar]:
    bars = _bars(list(dict.fromkeys(label for label, _ in runs)), runs)
    return sorted(bars, key=lambda bar: (bar.passed / bar.runs, -bar.runs))[:MAX_BARS]


def _by_tag(report: Report) -> list[Bar]:
    return _weakest_first([(tag, t) for c in report.cases for tag in c.tags for t in c.trials])


def _by_ending(trials: list[Trial]) -> list[Bar]:
    return _weakest_first([(trial.reason or trial.status, trial) for trial in trials])


def _by_latency(trials: list[Trial]) -> list[Bar]:
    """Each bar is labelled with its upper bound, which is a round number."""
    longest = max(trial.seconds for trial in trials)
    widths = (step * 10.0**power for power in range(-3, 9) for step in (1, 2, 5))
    width = next(width for width in widths if width * BINS >= longest)
    places = [max(1, ceil(round(trial.seconds / width, 6))) for trial in trials]
    labels = [latency(width * place) for place in range(1, max(places) + 1)]
    return _bars(labels, [(labels[p - 1], trial) for p, trial in zip(places, trials, strict=True)])


def _by_steps(trials: list[Trial]) -> list[Bar]:
    counts = sorted({trial.steps for trial in trials})
    return _bars(list(map(str, counts)), [(str(trial.steps), trial) for trial in trials])
