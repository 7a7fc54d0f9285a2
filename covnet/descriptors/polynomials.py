"""Many small polynomials, evaluated together in a few matrix products.

On a GPU, each arithmetic operation on a tensor is a kernel launch, however small the tensor is.
So a formula with many operations is first expanded into its terms, and those are stored as tables.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from covnet.descriptors.constants import constant


class Polynomial:
    """A sum of terms. Each term is the numbers of the variables in a product, and a coefficient."""

    def __init__(self, terms: Iterable[tuple[tuple[int, ...], float]] = ()) -> None:
        sums: dict[tuple[int, ...], float] = defaultdict(float)
        for variables, coefficient in terms:
            sums[tuple(sorted(variables))] += coefficient
        self.terms = [term for term in sums.items() if term[1]]

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self.terms, *other.terms])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -1 * other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial((a + b, x * y) for (a, x), (b, y) in product(self.terms, other.terms))

    def __rmul__(self, factor: float) -> "Polynomial":
        return self * Polynomial([((), factor)])


class Expanded:
    """Maps ``(B, inputs)`` float64 values to the ``(B, outputs)`` results of a formula.

    Args:
        formula: Takes a list of variables, and returns sums and products of them.
        inputs: The number of variables.

    Example:
        >>> difference_of_squares = Expanded(lambda v: [(v[0] + v[1]) * (v[0] - v[1])], 2)
        >>> difference_of_squares(torch.tensor([[3.0, 2.0]], dtype=torch.float64)).item()
        5.0
    """

    def __init__(
        self, formula: Callable[[list[Polynomial]], Sequence[Polynomial]], inputs: int
    ) -> None:
        results = formula([Polynomial([((number,), 1)]) for number in range(inputs)])
        outputs = [dict(result.terms) for result in results]
        products = sorted({variables for output in outputs for variables in output})
        self.degree = max(map(len, products))
        # All first factors come first, then all second ones. A product of lower degree is filled
        # up with factors of 1, which select no variable.
        factors = [variables[n : n + 1] for n in range(self.degree) for variables in products]
        self.selection = tuple(tuple(f == (number,) for f in factors) for number in range(inputs))
        self.ones = tuple(not factor for factor in factors)
        self.coefficients = tuple(tuple(out.get(p, 0.0) for out in outputs) for p in products)

    def __call__(self, values: Tensor) -> Tensor:
        """Evaluate the formula for each row."""
        ones = constant(self.ones, values.dtype, values.device)
        selection = constant(self.selection, values.dtype, values.device)
        coefficients = constant(self.coefficients, values.dtype, values.device)
        factors = torch.addmm(ones, values, selection).unflatten(1, (self.degree, -1)).unbind(1)
        products: Tensor = reduce(torch.mul, factors)
        return products @ coefficients
