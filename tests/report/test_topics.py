import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from airflow_kmeans import Profile


def fit_texts(workspace, texts, groups, weights=None):
    """Fit a model in which each of `groups` is one cluster, with earlier rows nearer to its centroid."""
    workspace.create_table("id UInt64, w Float64, vector Array(Float64), body Nullable(String), email String", "")
    vectors = [[100.0 * group, (-1) ** row * row / len(texts), *[0.0] * 18] for row, group in enumerate(groups)]
    columns = {"id": range(len(texts)), "w": weights or [1.0] * len(texts), "vector": vectors, "body": texts}
    emails = [f"first.last{row}@example.org" for row in columns["id"]]
    workspace.client.insert_arrow("data", pa.table(columns | {"email": emails}), settings={"async_insert": 0})
    profile = Profile(columns=["body", "email"], show_rows=True)
    return workspace.fit_model(["vector"], k=len(set(groups)), weight="w", profile=profile)


def test_words_are_ranked_by_class_based_tf_idf_and_common_words_are_left_out(workspace):
    random = np.random.default_rng(0)
    groups, weights = np.arange(300) % 3, random.integers(1, 4, 300)
    vocabulary = np.array([f"word{index}" for index in range(90)])
    probabilities = random.dirichlet(np.full(90, 0.3), 3)
    texts = [f"The {', the '.join(random.choice(vocabulary, 8, p=probabilities[group]))}." for group in groups]
    model = fit_texts(workspace, texts, groups.tolist(), weights.astype(float).tolist())

    counter = CountVectorizer()
    counts = (np.eye(3)[groups].T * weights) @ counter.fit_transform(texts).toarray()
    rates = counts / counts.sum(axis=1, keepdims=True)
    scores = np.sqrt(rates) * np.log(1 + counts.sum(axis=1).mean() / counts.sum(axis=0))
    for cluster in range(3):
        others = counts.sum(axis=0) - counts[cluster]
        ranked = np.argsort(-scores[cluster] * (rates[cluster] >= 3 * others / others.sum()), kind="stable")
        assert model.topics[cluster].words == counter.get_feature_names_out()[ranked[:10]].tolist()
        assert "the" not in model.topics[cluster].words
        vectors = np.array(workspace.query_column("SELECT vector FROM data ORDER BY id"))
        nearest = np.linalg.norm(vectors - model.centroids[cluster], axis=1).argsort()[:3]
        assert model.topics[cluster].texts == [texts[row] for row in nearest]


def test_tied_words_are_alphabetical_whatever_the_order_in_which_weights_are_summed(workspace):
    # 0.1 + 0.2 + 0.3 exceeds 0.3 + 0.2 + 0.1 by one ulp.
    texts = ["apple is in the"] * 3 + ["zebra is in the"] * 3 + ["mango is in the"] * 3 + ["other is in the"] * 3
    weights = [0.3, 0.2, 0.1, 0.1, 0.2, 0.3, 0.3, 0.2, 0.1, 0.1, 0.1, 0.1]
    model = fit_texts(workspace, texts, [0] * 9 + [1] * 3, weights)
    assert model.topics[0].words == ["apple", "mango", "zebra"]


def test_text_in_any_script_stays_text(workspace):
    expected = {
        "Кошка спит на тёплом окне дома": "кошка",
        "東京の天気は晴れです、東京は暑い。": "東京",
        "हिन्दी भाषा बहुत सुंदर है हिन्दी": "हिन्दी",
        "القطة تنام على النافذة الآن": "القطة",
        "“Café” — <b>it's</b> the café's; \\ crème": "café",
    }
    model = fit_texts(workspace, [*expected, *expected, None, ""], [*range(5), *range(5), 0, 1])
    assert len(model.topics) == len(expected)
    for cluster_id, (text, word) in enumerate(expected.items()):
        topic = model.topics[cluster_id]
        assert word in topic.words
        assert topic.texts == [text]


@pytest.mark.parametrize("texts", [["New York", "Los Angeles"] * 20, [None] * 40])
def test_labels_and_addresses_are_no_text(workspace, texts):
    assert fit_texts(workspace, texts, [0, 1] * 20).topics == {}


def test_cards_show_topics_in_place_of_dimensions(workspace, open_report):
    texts = ["cats <b>purr</b> and cats sleep", "stocks fall and stocks rise"] * 10
    page = open_report(fit_texts(workspace, texts, [0, 1] * 10))
    assert page.locator(".description").all_inner_texts() == ["purr, sleep, cats", "fall, rise, stocks"]
    assert page.locator("blockquote").all_inner_texts() == texts[:2]
    assert "vector[" not in page.locator("main").inner_text()
