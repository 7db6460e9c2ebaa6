"""The list of all problems, and ways to take part of it."""

import itertools
from collections.abc import Sequence

import numpy as np

from benchmarks.gauntlet import (
    contexts,
    curve_fits,
    gaps_and_losses,
    learners,
    linear,
    networks,
    planted,
    quantizers,
    transport,
)
from benchmarks.gauntlet.problem import Problem

SLICE_SEED = 0


def problems() -> list[Problem]:
    """Every problem, a family at a time. Neighbours share compilations."""
    modules = linear, curve_fits, networks, transport, learners, quantizers, gaps_and_losses
    listed = [problem for module in (*modules, planted, contexts) for problem in module.problems()]
    return list(itertools.chain(*families(listed)))


def matching(listed: Sequence[Problem], words: Sequence[str]) -> list[Problem]:
    """Those whose name holds any of the words; with no words, all."""
    return [own for own in listed if not words or any(word in own.name for word in words)]


def seeded_slice(listed: Sequence[Problem], count: int) -> list[Problem]:
    """`count` problems, drawn from the families in turn so that none is drawn from twice early."""
    rng = np.random.default_rng(SLICE_SEED)
    shuffled = lambda items: [items[index] for index in rng.permutation(len(items))]
    turns = itertools.zip_longest(*shuffled([shuffled(family) for family in families(listed)]))
    drawn = set(itertools.islice(filter(None, itertools.chain(*turns)), count))
    return [problem for problem in listed if problem in drawn]


def shard(listed: Sequence[Problem], number: int, shards: int) -> list[Problem]:
    """One of `shards` runs of neighbours, numbered from 1."""
    return list(listed[(number - 1) * len(listed) // shards : number * len(listed) // shards])


def families(listed: Sequence[Problem]) -> list[list[Problem]]:
    """The problems, grouped by family."""
    groups: dict[str, list[Problem]] = {}
    for problem in listed:
        groups.setdefault(problem.family, []).append(problem)
    return list(groups.values())
