"""Topics name each cluster's subject with whole words."""

import numpy as np

from tests.report.test_topics import fit_texts

BILLING_WORDS = ["invoice", "refund", "charged", "card", "payment", "receipt", "price", "tax", "overdue", "bank"]
SHIPPING_WORDS = ["parcel", "late", "courier", "tracking", "address", "damaged", "missing", "box", "depot", "customs"]


def generate_texts(vocabulary, count, template="{} {} {} {} {}", seed=0):
    random = np.random.default_rng(seed)
    return [template.format(*random.choice(vocabulary, 5, replace=False)) for _ in range(count)]


def test_a_column_is_text_although_one_word_texts_come_first(workspace):
    model = fit_texts(workspace, ["thanks"] * 2100 + generate_texts(BILLING_WORDS, 300), [0] * 2100 + [1] * 300)
    assert sorted(sorted(topic.words) for topic in model.topics.values()) == [sorted(BILLING_WORDS), ["thanks"]]


def test_two_clusters_on_one_subject_are_both_named_by_it(workspace):
    texts = generate_texts(BILLING_WORDS, 200) + generate_texts(SHIPPING_WORDS, 100)
    texts[0] += " zebra"
    texts[100] += " tuesday"
    model = fit_texts(workspace, texts, [0] * 100 + [1] * 100 + [2] * 100)
    expected = [sorted(SHIPPING_WORDS), sorted(BILLING_WORDS), sorted(BILLING_WORDS)]
    assert sorted(sorted(topic.words) for topic in model.topics.values()) == sorted(expected)


def test_sentences_beside_log_lines_are_not_named_by_stop_words(workspace):
    sentences = generate_texts(BILLING_WORDS, 60, "The {} is in the {} and the {} is not {} and it's {}")
    log_lines = [f"ERROR worker timeout code {number} retry" for number in range(400)]
    model = fit_texts(workspace, sentences + log_lines, [0] * 60 + [1] * 400)
    assert sorted(BILLING_WORDS) in [sorted(topic.words) for topic in model.topics.values()]


def test_words_stay_whole(workspace):
    persian_words = ["می\u200cخواهم", "کتاب\u200cها", "سفارش", "ارسال"]  # noqa: RUF001
    expected_words = {
        f"2FA mp3 O\u2019Brien pass\u00adword 2024 {'x' * 50}": ["2fa", "mp3", "o'brien", "password"],
        "İade İPTAL kargo ürün": ["iade", "iptal", "kargo", "ürün"],
        " ".join(persian_words): persian_words,
    }
    model = fit_texts(workspace, [*expected_words] * 2, [0, 1, 2] * 2)
    assert sorted(sorted(topic.words) for topic in model.topics.values()) == sorted(
        map(sorted, expected_words.values())
    )
