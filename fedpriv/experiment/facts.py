"""What is public about the clients: how many units each holds, and the label names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Self

from pydantic import Field

from fedpriv.experiment.settings import Count, Section

Size = Annotated[int, Field(ge=0, le=10**9)]


class Facts(Section):
    sizes: Annotated[dict[Count, Count], Field(min_length=1)]
    """How many clients hold each number of training units: short, however many they are."""
    test_units: Annotated[int, Field(ge=0, le=10**16)] = 0
    """The units that all clients together keep for scoring."""
    labels: list[str] = Field(default_factory=list)

    @classmethod
    def of(
        cls, train_units: Iterable[int], test_units: Iterable[int] = (), labels: Sequence[str] = ()
    ) -> Self:
        sizes = dict(sorted(Counter(map(int, train_units)).items()))
        return cls(sizes=sizes, test_units=int(sum(test_units)), labels=list(labels))

    @property
    def clients(self) -> int:
        return sum(self.sizes.values())

    @property
    def train_units(self) -> int:
        return sum(size * count for size, count in self.sizes.items())
