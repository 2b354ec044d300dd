"""The encodings that a run gives a spec's features, and the choices that it keeps from the model it continues."""

from collections.abc import Sequence

from airflow_kmeans.features.encodings import Code, Encoding, Number, build_encoding, unwrap_type
from airflow_kmeans.spec import Feature, KMeansSpec


def choose_default_encoding(feature: Feature, column_type: str, *, codes: bool) -> Encoding:
    """Return the encoding of `feature`, where a Bool is a category. With `codes`, a category is one dimension."""
    if unwrap_type(column_type) == "Bool" and not (feature.log or feature.cycle):
        feature = feature.model_copy(update={"category": True})
    encoding = build_encoding(feature, column_type)
    return Code(**{**dict(encoding), "kind": "code"}) if codes and encoding.kind == "category" else encoding


def find_logarithm_candidates(encodings: Sequence[Encoding], spec: KMeansSpec) -> list[Number]:
    """Return the numbers among `encodings` for which `spec` allows an automatic logarithm."""
    if spec.scaling or spec.outliers.action != "keep" or spec.distance == "cosine":
        return []
    pairs = zip(encodings, spec.features, strict=True)
    return [encoding for encoding, feature in pairs if isinstance(encoding, Number) and feature.log is None]


def inherit_encodings(
    encodings: Sequence[Encoding], spec: KMeansSpec, previous: Sequence[Encoding]
) -> list[Encoding] | None:
    """
    Return `encodings` with the automatic choices of `previous`, or None unless that has the same features.

    Other choices would move every cluster, and so end its id.
    """
    previous_by_label = {encoding.label: encoding for encoding in previous}
    candidates = find_logarithm_candidates(encodings, spec)

    def inherit_encoding(encoding: Encoding, feature: Feature) -> Encoding:
        old = previous_by_label.get(encoding.label)
        if isinstance(old, Number) and old.long_tailed and isinstance(encoding, Number) and encoding in candidates:
            return encoding.with_automatic_log()
        if (
            isinstance(old, Number)
            and encoding.kind == "category"
            and encoding.feature.category
            and not feature.category
        ):
            return build_encoding(feature, "Bool")  # the previous model encoded this column as a number
        return encoding

    result = [inherit_encoding(encoding, feature) for encoding, feature in zip(encodings, spec.features, strict=True)]
    is_same = {(encoding.feature, encoding.kind) for encoding in result} == {
        (encoding.feature, encoding.kind) for encoding in previous
    }
    return result if is_same else None
