"""Random forests and boosted trees, as the converters of scikit-learn, XGBoost and LightGBM write them.

The nodes of all trees are the rows of a few tables, and each sample has a current row for each tree:

    rows = roots
    repeat for the depth of the deepest tree:
        rows = true_child[rows] if sample[feature[rows]] <= threshold[rows] else false_child[rows]
    scores = the sum over the trees of weights[rows]

A leaf is its own child, so a walk that has ended stays where it is.
"""

from __future__ import annotations

import functools

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, FLOAT64, INT32
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.graph import Tensor, require
from weldnn.ops import indexing
from weldnn.ops.elementwise import Where
from weldnn.ops.movement import Broadcast, drop_axes
from weldnn.ops.reduction import ArgReduce, Reduce, Softmax

_COMPARISONS = {
    "BRANCH_LEQ": "less_equal",
    "BRANCH_LT": "less",
    "BRANCH_GTE": "greater_equal",
    "BRANCH_GT": "greater",
    "BRANCH_EQ": "equal",
    "BRANCH_NEQ": "not_equal",
}
# Each level is written out as operators.
_DEEPEST_TREE = 256


def _numbers(node: OnnxNode, name: str) -> np.ndarray:
    """A list of floats, which since opset 3 may instead be a tensor, so as to hold float64."""
    tensor = node.attribute(f"{name}_as_tensor", AttributeProto.TENSOR, None)
    listed = node.attribute(name, AttributeProto.FLOATS, ())
    return np.array(listed if tensor is None else node.scope.model.store.array(tensor), np.float64).ravel()


def _rows(places: dict[tuple[int, int], int], trees: tuple[int, ...], numbers: tuple[int, ...]) -> np.ndarray:
    """The rows of some nodes, each of which is named by its tree and its number in it. -1 is for none."""
    require(len(trees) == len(numbers), "the lists of trees and of their nodes differ in length")
    return np.array([places.get(key, -1) for key in zip(trees, numbers)], np.int32)


def _depth(roots: np.ndarray, children: np.ndarray, is_leaf: np.ndarray) -> int:
    level = roots
    for depth in range(_DEEPEST_TREE + 1):
        if is_leaf[level].all():
            return depth
        level = np.unique(children[:, level])
    raise UnsupportedModelError(f"a tree that is deeper than {_DEEPEST_TREE} levels, or has a cycle")


def _leaves(node: OnnxNode, places: dict[tuple[int, int], int]) -> Tensor:
    """For each sample and each tree, the row of the leaf that the sample reaches."""
    require(node[0].rank in (1, 2), f"the input is {node[0].type}, wanted a sample or a list of them")
    samples = node.reshape(node[0], (1, *node[0].shape)[-2:])
    samples = node.cast(samples, FLOAT64 if samples.dtype is FLOAT64 else FLOAT32)
    trees = node.integers("nodes_treeids")
    modes = np.array(node.attribute("nodes_modes", AttributeProto.STRINGS))
    features, thresholds = np.array(node.integers("nodes_featureids")), _numbers(node, "nodes_values")
    takes_missing = np.array(node.integers("nodes_missing_value_tracks_true", [0] * len(trees)), bool)
    lengths = {len(each) for each in (trees, places, modes, features, thresholds, takes_missing)}
    require(
        len(lengths) == 1 and len(trees) > 0, "the lists that describe the nodes do not name each node once"
    )
    if unknown := {*modes.tolist()} - {"LEAF", *_COMPARISONS}:
        raise UnsupportedModelError(f"the mode {min(unknown)!r}")
    # How often training reached each node, which is only a hint for laying out the code.
    _numbers(node, "nodes_hitrates")
    is_leaf = modes == "LEAF"
    children = np.array(
        [_rows(places, trees, node.integers(f"nodes_{side}nodeids")) for side in ("true", "false")]
    )
    children[:, is_leaf], features[is_leaf] = np.flatnonzero(is_leaf), 0
    require(children.min() >= 0, "a node's child is not in its tree")
    require(features.min() >= 0 and features.max() < 2**31, "a node tests a feature that does not exist")
    require(int(features.max()) < samples.shape[1], "a node tests a feature that the input does not have")
    # A tree's root is the first of its nodes.
    roots = np.unique(trees, return_index=True)[1]

    constant = node.graph.constant
    feature_table, threshold_table = constant(features, INT32), constant(thresholds, samples.dtype)
    child_tables, missing_table = [constant(each) for each in children], constant(takes_missing)
    mode_tables = {_COMPARISONS[mode]: constant(modes == mode) for mode in np.unique(modes[~is_leaf])}
    rows = node.add(Broadcast((samples.shape[0], len(roots))), constant(roots, INT32))
    for _ in range(_depth(roots, children, is_leaf)):
        look_up = functools.partial(indexing.gather, node.graph, indices=rows, axis=0)
        values, limits = (
            node.add(indexing.GatherElements(1), samples, look_up(feature_table)),
            look_up(threshold_table),
        )
        tests = [node.apply(comparison, values, limits) for comparison in mode_tables]
        if len(tests) > 1:
            tests = [
                node.apply("and", test, look_up(table)) for test, table in zip(tests, mode_tables.values())
            ]
        if takes_missing.any():
            tests.append(node.apply("and", node.apply("is_nan", values), look_up(missing_table)))
        is_true = functools.reduce(functools.partial(node.apply, "or"), tests)
        rows = node.add(Where(), is_true, *map(look_up, child_tables))
    return rows


def _scores(node: OnnxNode, prefix: str, columns: int, is_mean: bool = False) -> Tensor:
    """[samples, columns]. The attributes that start with `prefix` say what each leaf adds to each column."""
    keys = zip(node.integers("nodes_treeids"), node.integers("nodes_nodeids"))
    places = {key: row for row, key in enumerate(keys)}
    leaves = _leaves(node, places)
    rows = _rows(places, node.integers(f"{prefix}_treeids"), node.integers(f"{prefix}_nodeids"))
    targets, weights = np.array(node.integers(f"{prefix}_ids"), int), _numbers(node, f"{prefix}_weights")
    require(len(rows) == len(targets) == len(weights), "the lists that describe the weights differ in length")
    require(
        bool(np.all((rows >= 0) & (targets >= 0) & (targets < columns))), "a weight has no leaf or no column"
    )
    require(0 < columns <= len(weights), f"there are {columns} columns, and {len(weights)} weights")
    table = np.zeros((len(places), columns))
    np.add.at(table, (rows, targets), weights)
    reached = indexing.gather(node.graph, node.graph.constant(table, FLOAT32), leaves, 0)
    scores = drop_axes(node.graph, node.add(Reduce("mean" if is_mean else "sum", (1,)), reached), (1,))
    base = _numbers(node, "base_values")
    if len(base) not in (0, columns):
        raise UnsupportedModelError(f"{len(base)} base values for {columns} scores")
    return node.apply("add", scores, node.graph.constant(base, FLOAT32)) if len(base) else scores


def _transformed(node: OnnxNode, scores: Tensor) -> Tensor:
    transform = node.choice("post_transform", "NONE", "LOGISTIC", "SOFTMAX")
    if transform == "NONE":
        return scores
    return node.apply("sigmoid", scores) if transform == "LOGISTIC" else node.add(Softmax(1), scores)


@converts("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(node: OnnxNode) -> Tensor:
    is_mean = node.choice("aggregate_function", "SUM", "AVERAGE") == "AVERAGE"
    if node.integer("n_targets") == 1:
        # The standard transforms a lone score and ONNX Runtime does not, so neither result would be safe.
        node.choice("post_transform", "NONE")
    return _transformed(node, _scores(node, "target", node.integer("n_targets"), is_mean))


@converts("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(node: OnnxNode) -> list[Tensor]:
    if "classlabels_strings" in node.attributes:
        raise UnsupportedModelError("element type string")
    labels = np.array(node.integers("classlabels_int64s"), np.int64)
    if len(labels) == 2:
        if any(node.integers("class_ids")):
            # ONNX Runtime's label for this form is not that of the higher score, nor even one of the two.
            raise UnsupportedModelError("weights for the second of two classes")
        # One score stands for the second class. The standard is silent on this form, so it is read as ONNX
        # Runtime reads it: a probability if no weight is negative, and otherwise a margin around 0.
        score = _scores(node, "class", 1)
        is_probability = bool(_numbers(node, "class_weights").min() >= 0)
        best = node.cast(node.apply("greater", score, 0.5 if is_probability else 0.0), INT32)
        is_logistic = node.choice("post_transform", "NONE", "LOGISTIC") == "LOGISTIC"
        signed = node.apply("multiply", score, node.graph.constant([-1, 1], FLOAT32))
        offsets = node.graph.constant([1 if is_probability and not is_logistic else 0, 0], FLOAT32)
        scores = node.apply("add", signed, offsets)
    else:
        scores = _scores(node, "class", len(labels))
        best = node.add(ArgReduce("maximum", 1), scores)
    label = indexing.gather(node.graph, node.graph.constant(labels), drop_axes(node.graph, best, (1,)), 0)
    return [label, _transformed(node, scores)]
