"""What a comparison measured: every round's figures, kept whole so that the spread can be shown."""

from statistics import median
from typing import NamedTuple

import msgspec


class Figure(NamedTuple):
    key: str
    title: str
    higher_is_better: bool


THROUGHPUT = Figure("runs_per_s", "Runs/s", True)
CPU = Figure("cpu_ms", "CPU ms per run, all processes", False)
ALONE = Figure("alone_p50_ms", "One run alone, p50 ms", False)
BURST = Figure("burst_runs_per_s", "Runs/s in a burst, 1 s per model call", True)
STORED = Figure("stored_kb", "KB stored per waiting run", False)
FIGURES = [THROUGHPUT, CPU, ALONE, BURST, STORED]


def cpu_of(role: str) -> Figure:
    """Return the figure for one role's share of `CPU`."""
    return Figure(f"{CPU.key}.{role}", role, False)


class Spread(NamedTuple):
    median: float
    low: float
    high: float


class Results(msgspec.Struct):
    """The content of the `--json` file."""

    machine: str
    versions: dict[str, str]
    scale: float
    samples: dict[str, dict[str, list[float]]] = {}
    """One value a round, by contender and then by the figure's key."""

    def add(self, contender: str, figure: Figure, value: float) -> None:
        self.samples.setdefault(contender, {}).setdefault(figure.key, []).append(value)

    def spreads(self, figure: Figure) -> dict[str, Spread]:
        """Summarise a figure for each contender that has it."""
        return {
            contender: Spread(median(values), min(values), max(values))
            for contender, figures in self.samples.items()
            if (values := figures.get(figure.key))
        }

    def roles(self) -> list[Figure]:
        """Return the shares of `CPU` that any contender has."""
        keys = dict.fromkeys(key for figures in self.samples.values() for key in figures)
        return [cpu_of(key.partition(".")[2]) for key in keys if key.startswith(f"{CPU.key}.")]

    def caption(self) -> str:
        scaled = "" if self.scale == 1 else f" At {self.scale:g} times the usual number of runs."
        return f"Median, and lowest to highest round. {self.machine}.{scaled}"


def rounded(value: float) -> str:
    """Show about three significant digits, which is more than the rounds agree on."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
