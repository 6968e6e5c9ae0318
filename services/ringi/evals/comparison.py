"""A report beside its baseline, case by case."""

from collections.abc import Iterator, Sequence

from ringi.core.base import clip
from ringi.errors import RingiError
from ringi.evals.noise import Pair, judge, p_worse
from ringi.evals.report import CaseResult, Change, Comparison, Report, Trial, totals_of

_DIRECTIONS = ("worse", "better", "other_path")


def check_overlap(baseline: Report, fingerprints: dict[str, str]) -> None:
    if not any(fingerprints.get(case.name) == case.fingerprint for case in baseline.cases):
        raise RingiError(
            "The baseline has none of these cases, or has them as they were before an edit. "
            "Run the earlier agent on today's cases to make a new one."
        )


def compare(baseline: Report, report: Report) -> Comparison:
    old, new = ({case.name: case for case in r.cases} for r in (baseline, report))
    check_overlap(baseline, {name: case.fingerprint for name, case in new.items()})
    edited = [
        name for name in new if name in old and old[name].fingerprint != new[name].fingerprint
    ]
    both = [(old[name], new[name]) for name in new if name in old and name not in edited]
    pairs = [Pair(a.passes, len(a.trials), b.passes, len(b.trials)) for a, b in both]
    verdict, explanation = judge(pairs, deterministic=bool(baseline.notice and report.notice))
    changes = filter(None, (_change(*cases, pair) for cases, pair in zip(both, pairs, strict=True)))

    notes = [
        *_left_out("edited since", edited),
        *_left_out("not in the baseline", [name for name in new if name not in old]),
        *_left_out("only in the baseline", [name for name in old if name not in new]),
    ]
    if baseline.model != report.model:
        notes.append(f"The baseline's model was {baseline.model}. {baseline.notice or ''}".strip())
    return Comparison(
        verdict=verdict,
        explanation=explanation,
        p_worse=p_worse(pairs),
        p_better=p_worse([pair.reversed() for pair in pairs]),
        cases=len(both),
        before=totals_of([trial for before, _ in both for trial in before.trials]),
        after=totals_of([trial for _, after in both for trial in after.trials]),
        changes=sorted(changes, key=lambda change: _DIRECTIONS.index(change.direction)),
        notes=notes,
    )


def _change(before: CaseResult, after: CaseResult, pair: Pair) -> Change | None:
    if pair.gain:
        trials = before.example(passed=pair.gain < 0), after.example(passed=pair.gain > 0)
        direction = "worse" if pair.gain < 0 else "better"
        return Change(after.name, direction, pair[:2], pair[2:], *trials)  # type: ignore[arg-type]
    known = [_path(trial) for trial in before.trials]
    if any(_path(trial) in known for trial in after.trials):
        return None
    return Change(after.name, "other_path", pair[:2], pair[2:], before.trials[0], after.trials[0])


def _path(trial: Trial) -> object:
    return trial.status, trial.reason, [(c.tool, c.arguments, c.status) for c in trial.calls]


def _left_out(why: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"{len(names)} not compared, {why}: {clip(', '.join(names), 300)}."
