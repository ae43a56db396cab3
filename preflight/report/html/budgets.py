"""The dataloader's budgets as bars."""

from collections.abc import Sequence

from preflight.model.frozen import frozen
from preflight.model.grouping import grouped
from preflight.model.measurements import Budget
from preflight.model.text import size_text

_BARS_PER_RESOURCE = 3


@frozen
class Bar:
    budget: Budget

    @property
    def over(self) -> bool:
        return (self.budget.needed or 0) > self.budget.available

    @property
    def share(self) -> float:
        """Of what the job has. A need of something that it has none of counts as a very large share."""
        return max(self.budget.needed or 0, 0) / max(self.budget.available, 1e-9)

    @property
    def text(self) -> str:
        available = self._amount(self.budget.available)
        if self.budget.needed is None:
            return f"{available} available"
        return f"needs {self._amount(self.budget.needed)} of {available}"

    def _amount(self, value: float) -> str:
        return size_text(value) if self.budget.unit == "bytes" else f"{round(value, 1):.12g}"


def tightest(budgets: Sequence[Budget]) -> list[Bar]:
    """A few bars for each resource. Free memory differs on every host, so a large job has a budget for each."""
    resources = grouped(map(Bar, budgets), lambda bar: bar.budget.resource)
    return [
        bar
        for bars in resources.values()
        for bar in sorted(bars, key=lambda bar: (-bar.share, bar.budget.available))[:_BARS_PER_RESOURCE]
    ]
