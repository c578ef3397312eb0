"""Trains a ranker on tuning results, and writes it in the form that the dispatcher evaluates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocke import _native
from rocke._lazy import load
from rocke._native import TunedProblem
from rocke.tuning._store import Place, Store
from rocke.tuning._tune import CANDIDATES

_FEWEST_PROBLEMS = 8
_TREES = 150
_OUTLIER = 0.15  # in the logarithm of a time
_SETTINGS = {
    "learning_rate": 0.1,
    "num_leaves": 20,
    "feature_fraction": 0.5,
    "min_data_in_leaf": 10,
    "use_missing": False,
    "deterministic": True,
    "force_row_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}

Features = dict[str, float]


def train(op: str, arch: str, store: Place = None) -> int:
    """Learns from a store's results for one op and target, and adds the ranker to that store.

    It then chooses for calls of the same kinds and like sizes that were not tuned. If any results
    are measured, modelled ones are left out. Gives the number of problems that it learned from.
    """
    results, arch = Store(store), _native.canonical_arch(arch)
    problems = [p for p in results.read().problems if (p.arch, p.call.split()[0]) == (arch, op)]
    problems = [each for each in problems if each.measured] or problems
    results.append(fit(problems, op, arch)[0])
    return len(problems)


def fit(
    problems: Sequence[TunedProblem],
    op: str,
    arch: str,
    trees: int = _TREES,
    known: Callable[[Features], float] | None = None,
) -> tuple[dict[str, Any], Any]:
    """The store's record of a ranker, and LightGBM's own model.

    The trees learn how the estimator is wrong. Only the order within a problem matters, so what all
    of its candidates have in common is left out of each error. So is the part of it that
    is `known` from earlier trees.
    """
    try:
        lightgbm = load("lightgbm")
    except ImportError:
        raise ValueError("training needs LightGBM: pip install lightgbm") from None
    groups = [group for group in map(timed_features, problems) if len(group) > 1]
    if len(groups) < _FEWEST_PROBLEMS:
        raise ValueError(
            f"training needs {_FEWEST_PROBLEMS} tuned {op} problems with several candidates on "
            f"{arch}, but the store has {len(groups)}. Tune more."
        )
    rows, times = zip(*(row for group in groups for row in group))
    names = sorted({name for row in rows for name in row})
    table = np.array([[row.get(name, 0) for name in names] for row in rows])
    errors = np.log(np.array([row["cost"] for row in rows]) / times)
    if known:
        errors -= [known(row) for row in rows]
    problem = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    # The slow candidates of a problem hardly matter.
    least = np.array([min(seconds for _, seconds in group) for group in groups])
    weights = (least[problem] / times) ** 2

    def slopes(predicted: Any, _: Any) -> tuple[Any, Any]:
        off = predicted - errors
        off -= (np.bincount(problem, off * weights) / np.bincount(problem, weights))[problem]
        return np.clip(off, -_OUTLIER, _OUTLIER) * weights, weights

    model = lightgbm.train(
        _SETTINGS | {"objective": slopes}, lightgbm.Dataset(table, errors), trees
    )

    sizes = [_native.call_features(each.call) for each in problems]
    seen = {key: [each[key] for each in sizes if key in each] for row in sizes for key in row}
    record = {
        "ranker": op,
        "arch": arch,
        "evidence": "measured" if problems[0].measured else "modelled",
        "depth": min(max(map(len, groups)), CANDIDATES),
        "kinds": sorted({_native.call_kind(each.call) for each in problems}),
        "ranges": {key: [min(values), max(values)] for key, values in seen.items()},
        "corrects": True,
        "features": names,
        "trees": [_nodes(tree["tree_structure"], []) for tree in model.dump_model()["tree_info"]],
    }
    return record, model


def timed_features(problem: TunedProblem) -> list[tuple[Features, float]]:
    times = {each.config: each.seconds for each in problem.timings if not each.failure}
    ranked = _native.candidate_features(
        problem.call, problem.arch, problem.compute_units, 2 * CANDIDATES
    )
    return [(features, times[config]) for config, features in ranked if config in times]


def _nodes(node: dict[str, Any], flat: list[Any]) -> list[Any]:
    if "leaf_value" in node:
        flat.append(round(node["leaf_value"], 4))
        return flat
    branch = [node["split_feature"], float(f"{node['threshold']:.9g}")]
    flat.append(branch)
    _nodes(node["left_child"], flat)
    branch.append(len(flat))
    return _nodes(node["right_child"], flat)
