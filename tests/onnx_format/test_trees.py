"""Ensembles of decision trees, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import weldnn

from .sketch import Sketch

ML = {"domain": "ai.onnx.ml"}
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


class TreeSketch(Sketch):
    def model(self):
        model = super().model()
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
        return model

    def samples(self):
        """Few distinct values, so that some equal a threshold. A few are missing."""
        return self.input("40", 4, value=self.random.choice([-1, 0, 1, 2, np.nan], (40, 4)))

    def forest(self, prefix, columns, modes=MODES[:1], weights=(-1, 1)):
        """Trees of depths 0 to 4, with gaps in their numbers and in those of their nodes."""
        nodes, leaves, random = [], [], self.random

        def grow(tree, number, depth):
            is_leaf = depth == 0 or (number > 3 and random.random() < 0.2)
            mode, children = (
                ("LEAF", (0, 0)) if is_leaf else (random.choice(modes), (2 * number, 2 * number + 1))
            )
            feature, threshold, takes_missing = random.integers((4, 2, 2)).tolist()
            nodes.append((tree, number, str(mode), *children, feature, float(threshold), takes_missing))
            leaves.extend(
                (tree, number, column, random.uniform(*weights)) for column in range(columns) if is_leaf
            )
            for child in () if is_leaf else children:
                grow(tree, child, depth - 1)

        for depth in range(5):
            grow(3 * depth, 1, depth)
        names = "treeids nodeids modes truenodeids falsenodeids featureids values missing_value_tracks_true"
        attributes = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes))}
        names = ("treeids", "nodeids", "ids", "weights")
        return attributes | {f"{prefix}_{name}": column for name, column in zip(names, zip(*leaves))} | ML


@pytest.mark.parametrize("free", [False, True])
def test_regressors(backend, free):
    m = TreeSketch(free=free)
    x = m.samples()
    m.output(
        m.TreeEnsembleRegressor(x, n_targets=1, base_values=[0.5], **m.forest("target", 1, MODES)),
        m.TreeEnsembleRegressor(x, n_targets=2, post_transform="LOGISTIC", **m.forest("target", 2)),
        m.TreeEnsembleRegressor(
            x, n_targets=2, aggregate_function="AVERAGE", base_values=[1.0, 2.0], **m.forest("target", 2)
        ),
    )
    m.check(backend)


@pytest.mark.parametrize(
    ("labels", "columns", "weights", "options"),
    [
        ([7, 3, 5], 3, (-1, 1), {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.3]}),
        ([7, 3, 5], 3, (0, 0.2), {}),
        ([7, 3], 1, (0, 0.2), {}),
        ([7, 3], 1, (-1, 1), {}),
        ([7, 3], 1, (-1, 1), {"base_values": [0.3]}),
        ([7, 3], 1, (-1, 1), {"post_transform": "LOGISTIC"}),
        ([7, 3], 1, (-1, 1), {"post_transform": "LOGISTIC", "base_values": [0.3]}),
        ([7, 3], 1, (0, 0.2), {"post_transform": "LOGISTIC", "base_values": [-0.3]}),
    ],
)
def test_classifiers(backend, labels, columns, weights, options):
    m = TreeSketch(free=True)
    forest = m.forest("class", columns, weights=weights)
    m.output(
        *m.TreeEnsembleClassifier(m.samples(), outputs=2, classlabels_int64s=labels, **forest, **options)
    )
    m.check(backend)


@pytest.mark.parametrize(
    ("name", "value", "kind", "cause"),
    [
        ("nodes_truenodeids", 1, weldnn.UnsupportedModelError, "cycle"),
        ("nodes_truenodeids", 999, weldnn.InvalidModelError, "child"),
        ("nodes_featureids", 4, weldnn.InvalidModelError, "feature"),
        ("nodes_nodeids", 1, weldnn.InvalidModelError, "each node once"),
        ("nodes_modes", "BRANCH_MEMBER", weldnn.UnsupportedModelError, "BRANCH_MEMBER"),
        ("target_ids", 1, weldnn.InvalidModelError, "column"),
    ],
)
def test_a_bad_forest_is_refused(name, value, kind, cause):
    m = TreeSketch()
    forest = m.forest("target", 1)
    forest[name] = [value] * len(forest[name])
    m.output(m.TreeEnsembleRegressor(m.samples(), n_targets=1, **forest))
    with pytest.raises(kind, match=cause):
        weldnn.load(m.data())


def test_the_forms_on_which_onnx_runtime_departs_from_the_standard_are_refused():
    m = TreeSketch()
    m.output(
        m.TreeEnsembleRegressor(m.samples(), n_targets=1, post_transform="LOGISTIC", **m.forest("target", 1)),
        *m.TreeEnsembleClassifier(m.samples(), outputs=2, classlabels_int64s=[7, 3], **m.forest("class", 2)),
    )
    with pytest.raises(weldnn.UnsupportedModelError, match=r"'LOGISTIC'.*second of two classes"):
        weldnn.load(m.data())
