"""Generated tasks, whose items have a known difficulty: the base class, the registry and the three that ship."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from random import Random
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from looped_common import limits
from looped_common.errors import UserError, suggest
from looped_common.settings import Settings, validate

# The input's words, and for each the word that its position must predict, or None.
Item = tuple[list[str], list[str | None]]


class DataGenerator(Settings):
    """A task, whose fields are the keys of a recipe's `generator`. It may draw only from `rng` and `seed`."""

    unit: ClassVar[str] = "steps"  # of difficulty
    plugin_code: ClassVar[str | None] = None  # the hash of the plugin that defines the generator

    seed: int = 0  # the recipe's
    items: int = Field(default=100_000, gt=0, le=limits.GENERATED_ITEMS)
    test_items: int = Field(default=256, gt=0, le=limits.GENERATED_TEST_ITEMS)  # of each difficulty

    @abstractmethod
    def vocabulary(self) -> list[str]: ...

    @abstractmethod
    def trained(self) -> range:
        """The difficulties of training items."""

    @abstractmethod
    def tested(self) -> range:
        """The difficulties of the held-out task, which should go beyond the trained ones."""

    @abstractmethod
    def item(self, rng: Random, difficulty: int) -> Item:
        """Draw one item. An item counts as solved if every label is predicted."""

    @abstractmethod
    def chance(self, difficulty: int) -> float:
        """The share of items that the best blind guess solves."""

    def training_item(self, rng: Random) -> Item:
        return self.item(rng, rng.choice(self.trained()))

    def longest_item(self) -> int:
        rng = Random(0)
        return max(len(self.training_item(rng)[0]) for _ in range(256))


class _Walk(DataGenerator):
    """A walk with a label after each step. Labels are never inputs, so step n takes n steps of thought."""

    steps: int
    test_steps: int

    @abstractmethod
    def walk(self, rng: Random, steps: int) -> Item: ...

    def trained(self) -> range:
        return range(1, self.steps + 1)

    def tested(self) -> range:
        return range(1, self.test_steps + 1)

    def training_item(self, rng: Random) -> Item:
        return self.walk(rng, self.steps)

    def item(self, rng: Random, difficulty: int) -> Item:
        # Walks are at least as long as in training: there are too few short walks to hold any out.
        steps = max(difficulty, self.steps)
        words, labels = self.walk(rng, steps)
        asked = len(words) - 1 - (steps - difficulty)
        return words, [label if at == asked else None for at, label in enumerate(labels)]


class Chain(_Walk):
    """A value, then permutations to apply to it: `3 f1 f4 f0`. The word problem of a group, as in state tracking."""

    values: int = Field(default=5, ge=3, le=7)
    steps: int = Field(default=12, gt=0, le=limits.GENERATED_DIFFICULTY)
    test_steps: int = Field(default=16, gt=0, le=limits.GENERATED_DIFFICULTY)

    @cached_property
    def permutations(self) -> list[list[int]]:
        """The rows of a Latin square, so that the answer is at chance as long as any one word is unknown."""
        rng, size = Random(self.seed), self.values
        while True:
            rows: list[list[int]] = []
            while len(rows) < size:
                row = rng.sample(range(size), size)
                if all(one != other for earlier in rows for one, other in zip(row, earlier, strict=True)):
                    rows.append(row)
            if 2 * _group_size(rows) >= math.factorial(size):  # a smaller group can be solved by counting
                return rows

    def vocabulary(self) -> list[str]:
        return [prefix + str(value) for prefix in ("", "f") for value in range(self.values)]

    def walk(self, rng: Random, steps: int) -> Item:
        value, *moves = rng.choices(range(self.values), k=1 + steps)
        words, labels = [str(value), *(f"f{move}" for move in moves)], []
        for move in moves:
            value = self.permutations[move][value]
            labels.append(str(value))
        return words, [None, *labels]

    def chance(self, difficulty: int) -> float:
        return 1 / self.values


def _group_size(permutations: list[list[int]]) -> int:
    group: set[tuple[int, ...]] = set()
    new = {tuple(row) for row in permutations}
    while new:
        group |= new
        new = {tuple(row[value] for value in member) for member in new for row in permutations} - group
    return len(group)


class Hops(_Walk):
    """k-hop lookup: pairs of a node and its successor, a start, and `>` for each hop: `2 0 0 1 1 2 : 0 > >`."""

    unit: ClassVar[str] = "hops"

    nodes: int = Field(default=16, ge=3, le=limits.GENERATED_DIFFICULTY)
    steps: int = Field(default=5, gt=0)
    test_steps: int = Field(default=8, gt=0)

    @model_validator(mode="after")
    def _check_enough_nodes(self) -> Self:
        if self.nodes < 2 * max(self.steps, self.test_steps):
            raise ValueError("nodes must be at least twice steps and test_steps, or walking backwards is shorter")
        return self

    def vocabulary(self) -> list[str]:
        return [*map(str, range(self.nodes)), ":", ">"]

    def walk(self, rng: Random, steps: int) -> Item:
        cycle = [str(node) for node in rng.sample(range(self.nodes), self.nodes)]
        pairs = rng.sample(list(zip(cycle, cycle[1:] + cycle[:1], strict=True)), self.nodes)
        question = [*(node for pair in pairs for node in pair), ":", cycle[0]]
        return question + [">"] * steps, [*[None] * len(question), *cycle[1 : steps + 1]]

    def chance(self, difficulty: int) -> float:
        return 1 / (self.nodes - 1)  # the walk never comes back to its start


class Addition(DataGenerator):
    """Two numbers and their sum, each from its last digit: `7 5 + 6 8 = 3 4 1`. The sum is predicted digit by digit."""

    unit: ClassVar[str] = "digits"

    digits: int = Field(default=6, ge=2, le=limits.GENERATED_DIFFICULTY)
    test_digits: int = Field(default=9, ge=2, le=limits.GENERATED_DIFFICULTY)

    def vocabulary(self) -> list[str]:
        return list("0123456789+=")

    def trained(self) -> range:
        return range(1, self.digits + 1)

    def tested(self) -> range:
        return range(2, self.test_digits + 1)  # there are too few sums of one digit to hold any out

    def item(self, rng: Random, difficulty: int) -> Item:
        first, second = rng.randrange(10**difficulty), rng.randrange(10**difficulty)
        question = f"={second:0{difficulty}}+{first:0{difficulty}}"[::-1]
        answer = f"{first + second:0{difficulty + 1}}"[::-1]
        return list(question + answer[:-1]), [*[None] * (len(question) - 1), *answer]

    def chance(self, difficulty: int) -> float:
        return 10.0**-difficulty


# A plugin adds generators through `pipeline.extend.GENERATORS`.
GENERATORS: dict[str, type[DataGenerator]] = {"chain": Chain, "hops": Hops, "addition": Addition}


def build_generator(keys: Mapping[str, Any], seed: Any) -> DataGenerator:
    """The generator that a recipe's `generator` and `seed` describe."""
    options = dict(keys)
    name = str(options.pop("name", ""))
    if name not in GENERATORS:
        advice = f"{suggest(name, GENERATORS)} (your own must be listed in `plugins`)"
        raise UserError(f"generator.name: there is no generator '{name}'; {advice}")
    if missing := sorted(GENERATORS[name].__abstractmethods__):
        raise UserError(f"generator.name: the class of '{name}' must define {', '.join(missing)}")
    return validate(GENERATORS[name], {"seed": seed} | options, f"generator {name}")
