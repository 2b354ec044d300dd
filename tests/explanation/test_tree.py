import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

from airflow_kmeans.model.explanation.tree import fit_tree
from airflow_kmeans.model.explanation.variables import Variable
from tests.model.builders import seeds

VARIABLE = Variable(operand="x", compute_values=np.ravel)


def round_threshold(_, low, high):
    return VARIABLE.round_threshold(low, high)


def match_leaves(values, leaves):
    matches = np.ones((len(leaves), values.shape[1]), bool)
    for row, (_, intervals) in zip(matches, leaves, strict=True):
        for index, (low, high) in intervals.items():
            row &= (values[index] >= low) & (values[index] < high)
    return matches


@given(seeds, st.integers(1, 400), st.integers(1, 4), st.integers(2, 6), st.integers(0, 3))
def test_each_row_matches_one_leaf_and_the_tree_is_as_accurate_as_scikit_learn(seed, row_count, width, k, digits):
    random = np.random.default_rng(seed)
    values = random.standard_normal((width, row_count)).round(digits)
    labels = (random.standard_normal((k, width)) @ values).argmax(axis=0)
    leaves = fit_tree(values, labels, round_threshold)
    assert (match_leaves(3 * random.standard_normal((width, 100)), leaves).sum(axis=0) == 1).all()
    predicted = np.array([label for label, _ in leaves])[match_leaves(values, leaves).argmax(axis=0)]
    if len(leaves) > 1:
        reference = DecisionTreeClassifier(max_leaf_nodes=len(leaves), random_state=0).fit(values.T, labels)
        assert (predicted == labels).mean() >= reference.score(values.T, labels) - 0.02


@given(st.lists(st.floats(-1e150, 1e150, allow_subnormal=False), min_size=2, max_size=2, unique=True).map(sorted))
def test_a_rounded_threshold_separates_its_two_values(pair):
    low, high = pair
    assert low < VARIABLE.round_threshold(low, high) <= high
