"""Extents that are not known yet, as polynomials in numbered unknowns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import attrs

_MOST_TERMS, _MOST_FACTORS = 12, 8
_Term: TypeAlias = tuple[tuple[int, ...], int]


@attrs.frozen(cache_hash=True)
class Polynomial:
    """A sum of terms, each some unknowns and a coefficient. It is never a plain number."""

    terms: tuple[_Term, ...]


Size: TypeAlias = int | Polynomial
Dims: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _total(terms: Iterable[_Term]) -> Size:
    sums: Counter[tuple[int, ...]] = Counter()
    for factors, coefficient in terms:
        sums[factors] += coefficient
    kept = sorted(term for term in sums.items() if term[1])
    return Polynomial(tuple(kept)) if any(factors for factors, _ in kept) else sums[()]


class Sizes:
    """Arithmetic on sizes. Two that compare equal are equal whenever the model runs."""

    def __init__(self) -> None:
        self._unknowns: dict[Hashable, Polynomial] = {}
        self._extents: set[Size] = set()
        self._scarce: set[int] = set()
        self._widest: dict[Size, frozenset[Size]] = {}

    def unknown(self, key: Hashable, *, scarce: bool = False, of: Iterable[Size] = ()) -> Size:
        """The same unknown for the same key. A `scarce` one is often 0, as a count of hits is;
        so is one that is computed `of` such a size."""
        if key not in self._unknowns:
            if scarce or any(map(self.is_scarce, of)):
                self._scarce.add(len(self._unknowns))
            self._unknowns[key] = Polynomial((((len(self._unknowns),), 1),))
        return self._unknowns[key]

    def extent(self, size: Size) -> Size:
        """Note that a tensor has this extent, which is therefore not negative."""
        self._extents.add(size)
        return size

    def is_scarce(self, size: Size) -> bool:
        return any(not self._scarce.isdisjoint(factors) for factors, _ in _terms(size))

    def is_natural(self, size: Size) -> bool:
        """Whether it is never negative."""
        return (isinstance(size, Polynomial) and size in self._extents) or all(
            coefficient >= 0 and all(Polynomial((((n,), 1),)) in self._extents for n in factors)
            for factors, coefficient in _terms(size)
        )

    def add(self, a: Size, b: Size) -> Size:
        return self._bounded(_total((*_terms(a), *_terms(b))))

    def sub(self, a: Size, b: Size) -> Size:
        return self.add(a, self.mul(b, -1))

    def mul(self, a: Size, b: Size) -> Size:
        pairs = ((tuple(sorted(f + g)), c * d) for f, c in _terms(a) for g, d in _terms(b))
        return self._bounded(_total(pairs))

    def product(self, sizes: Iterable[Size]) -> Size:
        result: Size = 1
        for size in sizes:
            result = self.mul(result, size)
        return result

    def div(self, a: Size, b: Size) -> Size:
        """The quotient, rounded towards zero."""
        if isinstance(a, int) and isinstance(b, int) and b:
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        (factors, coefficient), *more = _terms(b)
        if coefficient and not more:
            divisor = Counter(factors)
            if all(c % coefficient == 0 and divisor <= Counter(f) for f, c in _terms(a)):
                return _total(
                    (tuple(sorted((Counter(f) - divisor).elements())), c // coefficient)
                    for f, c in _terms(a)
                )
        return self.unknown(("div", a, b), of=(a, b))

    def eq(self, a: Size, b: Size) -> Size:
        """1 or 0 where that is certain."""
        if a == b:
            return 1
        apart = any(self.is_natural(self.sub(self.sub(m, n), 1)) for m, n in ((a, b), (b, a)))
        negative = any(
            isinstance(m, int) and m < 0 and self.is_natural(n) for m, n in ((a, b), (b, a))
        )
        return 0 if apart or negative else self.unknown(("eq", a, b), scarce=True)

    def where(self, test: Size, a: Size, b: Size) -> Size:
        if isinstance(test, int) or a == b:
            return a if test else b
        return self.unknown(("where", test, a, b), of=(a, b))

    def broadcast(self, shapes: Sequence[Dims]) -> Dims:
        rank = max(map(len, shapes), default=0)
        aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(self._spread(set(sizes) - {1}) for sizes in zip(*aligned, strict=True))

    def _spread(self, sizes: set[Size]) -> Size:
        if len(sizes) < 2:
            return sizes.pop() if sizes else 1
        if fixed := [size for size in sizes if isinstance(size, int)]:
            return fixed[0]
        members = frozenset(n for size in sizes for n in self._widest.get(size, [size]))
        result = self.unknown(members, of=sizes)
        if len(members) <= _MOST_TERMS:
            self._widest[result] = members
        return result

    def _bounded(self, size: Size) -> Size:
        terms = _terms(size)
        small = all(len(f) <= _MOST_FACTORS and abs(c) <= 2**63 for f, c in terms)
        return size if small and len(terms) <= _MOST_TERMS else self.unknown(size, of=[size])
