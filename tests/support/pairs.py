"""Combinations of parts: CI covers every pair, and the exhaustive tests the rest."""

import itertools

import pytest


def pairwise(*choices, allowed=lambda *_: True):
    """`(first, rest)`, such that each two values that may meet do so in one of the first."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    rest = [case for case in itertools.product(*choices) if allowed(*case)]
    unmet, quick = set().union(*map(pairs, rest)), []
    while unmet:
        quick.append(best := max(rest, key=lambda case: len(pairs(case) & unmet)))
        unmet -= pairs(best)
        rest.remove(best)
    return quick, rest


def slow(cases, most=1):
    """Of a long list CI runs up to `most`, evenly spread, and `make test-exhaustive` the rest."""
    cases, marks = list(cases), [pytest.mark.slow, pytest.mark.exhaustive]
    stride = -(-len(cases) // most) | 1  # odd, since cases often alternate in one setting
    return [
        pytest.param(*(x if type(x) is tuple else [x]), marks=marks[: 1 + bool(number % stride)])
        for number, x in enumerate(cases)
    ]


def first_quick(cases, count=1, most=1):
    cases = list(cases)
    return cases[:count] + slow(cases[count:], most)


def in_ci(cases, quick=1):
    """CI runs them all, the first ones among the quick tests."""
    return first_quick(cases, quick, most=len(cases))
