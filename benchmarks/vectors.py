"""Real vectors as Float32 matrices, made from Debian's `dataset-fashion-mnist` and `wordnet-base`."""

import gzip
from pathlib import Path

import numpy as np

CACHE = Path.home() / ".cache" / "airflow-kmeans"
_IMAGES = Path("/usr/share/datasets/fashion-mnist")
_WORDNET = Path("/usr/share/wordnet")
_ENCODER = "Xenova/all-MiniLM-L6-v2"
_BATCH = 64
_MIN_TOKENS_PER_TEXT = 12


def load_images(part="train"):
    """Fashion-MNIST (Zalando Research): 60,000 pictures of 784 pixels, or 10,000 others as the part "t10k"."""
    pixels = gzip.decompress((_IMAGES / f"{part}-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(pixels, "u1", offset=16).reshape(-1, 784).astype("f4")


def load_patches(rows=1_000_000, shape=(8, 16), part="train"):
    """Rectangles cut from the pictures at random positions."""
    windows = np.lib.stride_tricks.sliding_window_view(load_images(part).reshape(-1, 28, 28), shape, axis=(1, 2))
    positions = np.random.default_rng(0).integers(windows.shape[:3], size=(rows, 3))
    return windows[*positions.T].reshape(rows, -1)


def load_definitions():
    """The 117,659 definitions of WordNet (Princeton University)."""
    return [gloss.partition('; "')[0].strip() for gloss in _read_glosses()]


def _read_glosses():
    files = (_WORDNET / f"data.{part_of_speech}" for part_of_speech in ("noun", "verb", "adj", "adv"))
    lines = (line for file in files for line in file.read_text().splitlines() if not line.startswith(" "))
    return [line.partition("|")[2] for line in lines]


def load_embeddings():
    """A unit vector of 384 numbers for each definition."""

    def embed_definitions():
        texts = load_definitions()
        vectors = np.empty((len(texts), 384), "f4")
        for indexes, states, mask in _encode_texts(texts):
            vectors[indexes] = np.einsum("btd,bt->bd", states, mask)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return _load_cached("wordnet", embed_definitions)


def load_token_embeddings(row_count):
    """The encoder's state of 384 numbers for each of the first `row_count` tokens of the definitions."""

    def embed_tokens():
        texts = load_definitions()[: row_count // _MIN_TOKENS_PER_TEXT]
        return np.concatenate([states[mask > 0] for _, states, mask in _encode_texts(texts)])[:row_count]

    return _load_cached(f"tokens-{row_count}", embed_tokens)


def _load_cached(name, compute_matrix):
    """Embeddings take minutes to compute."""
    path = CACHE / f"{name}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, compute_matrix())
    return np.load(path)


def _encode_texts(texts):
    """Yield batches of indexes into `texts`, with the states of their tokens and the mask of the padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_ENCODER, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest of a batch
    encoder = onnxruntime.InferenceSession(hf_hub_download(_ENCODER, "onnx/model_quantized.onnx"))
    for indexes in np.array_split(np.argsort([len(text) for text in texts], kind="stable"), len(texts) // _BATCH):
        tokens = tokenizer.encode_batch([texts[index] for index in indexes])
        ids = np.array([encoding.ids for encoding in tokens])
        mask = np.array([encoding.attention_mask for encoding in tokens])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        yield indexes, encoder.run(None, inputs)[0], mask
