"""What the families of products share: they may decline, and they may copy a factor before they read it."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from numgemm.core.problems import A, Problem, Product
from numgemm.gpu.common.commands import Launch
from numgemm.gpu.common.family import Machine, first_launch
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.repack import Lines, after_copies, reading_copies
from numgemm.gpu.portable import products
from numgemm.gpu.tiles.picks import after_sorting

Choice = TypeVar("Choice")


class Route(NamedTuple, Generic[Choice]):
    choice: Choice  # a tile, or a whole kernel
    shares: int = 1  # of K
    copies: Sequence[bool] = (False, False)  # whether `a` and `b` are repacked first


@dataclass(frozen=True)
class ProductFamily(ABC, Generic[Choice]):
    """All but `prepare` take a product with plain strides."""

    name: str

    @abstractmethod
    def route(self, problem: Product, limits: DeviceLimits, aligned: Sequence[bool]) -> Route[Choice] | None:
        """The route, or None to decline. `aligned` says whether the addresses of `a` and `b` are."""

    @abstractmethod
    def multiply(
        self, machine: Machine, problem: Product, route: Route[Choice], a: Lines, b: Lines
    ) -> Launch:
        """The launch that multiplies `a` and `b`, which may be copies. The problem has their strides."""

    @abstractmethod
    def rows_of(self, choice: Choice) -> int:
        """The rows in a tile of this choice."""

    def factors(self, problem: Product) -> tuple[Lines, Lines]:
        return Lines.of(problem)

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Product) or not gathering_of(problem).suits_tiles:
            return None
        product = plain_strides(problem)

        def realign(*aligned: bool) -> Launch:
            if route := self.route(product, machine.limits, aligned):
                return self.launch(machine, product, route)
            return first_launch([products], machine, problem)

        route = self.route(product, machine.limits, (True, True))
        return self.launch(machine, product, route)._replace(realign=realign) if route else None

    def launch(self, machine: Machine, problem: Product, route: Route[Choice]) -> Launch:
        copies = dict(itertools.compress(enumerate(self.factors(problem), A), route.copies))
        a, b = (x.copied() if slot in copies else x for slot, x in enumerate(self.factors(problem), A))
        problem = reading_copies(problem, self.factors(problem), copies)
        launch = after_copies(machine, copies, self.multiply(machine, problem, route, a, b))
        return after_sorting(machine, problem, self.rows_of(route.choice), launch)
