"""What benchmarks yield, and the table that is printed of it."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """Two figures from one run, and a target for ours over theirs."""

    work: str
    ours: float
    compared_with: str
    theirs: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self) -> float:
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value <= (self.at_most or self.value)

    def cells(self) -> list[str]:
        target = f"{self.at_least:.3g} or more" if self.at_least else ""
        target = f"{self.at_most:.3g} at most" if self.at_most else target
        return [
            self.work,
            _figure(self.ours, self.unit),
            self.compared_with,
            _figure(self.theirs, self.unit),
            f"{self.value:.{4 if self.value < 0.01 else 2 if self.value < 2 else 1}f}",
            target + ("" if self.met else ": **missed**"),
        ]


@dataclass(frozen=True)
class Figure:
    """One that has nothing to be compared with."""

    work: str
    value: float
    unit: str
    met = True

    def cells(self) -> list[str]:
        return [self.work, _figure(self.value, self.unit), "", "", "", ""]


Result = Ratio | Figure


def print_table(results: Iterable[Result]) -> bool:
    """As Markdown, each row as soon as it is measured. Returns whether every target was met."""
    print("| Work | Restante | Compared with | | Ratio | Target |\n|---|--:|---|--:|--:|---|")
    met = True
    for result in results:
        print(f"| {' | '.join(result.cells())} |", flush=True)
        met &= result.met
    return met


def milliseconds(work: Callable[[], object], times: int = 1) -> float:
    """The median."""

    def once() -> float:
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1000

    return statistics.median(once() for _ in range(times))


def _figure(value: float, unit: str) -> str:
    number = f"{value:,.{1 if value < 20 and value % 1 else 0}f}"
    return number + unit if unit.startswith("/") else f"{number} {unit}".strip()
