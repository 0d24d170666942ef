"""Python's own help texts, as data to train on."""

from pydoc_data.topics import topics

import numpy as np

# Some topics repeat others. Each line stands once, so held-out text is new.
_LINES = (line for name in sorted(topics) for line in topics[name].splitlines())
TEXT = "\n".join(dict.fromkeys(_LINES))


def characters() -> np.ndarray:
    return np.frombuffer(TEXT.encode("ascii", "replace"), np.uint8).astype(np.int32)


def tokens(repository: str) -> np.ndarray:
    """The text as a pretrained model's tokenizer cuts it."""
    from tokenizers import Tokenizer

    return np.int32(Tokenizer.from_pretrained(repository).compile().encode(TEXT).ids)


def split(ids: np.ndarray, context: int = 64) -> list[np.ndarray]:
    """Training, validation and test windows: 80%, 10% and 10% of the text."""
    windows = ids[: len(ids) // (context + 1) * (context + 1)].reshape(-1, context + 1)
    windows = np.random.default_rng(0).permutation(windows)
    return np.split(windows, [len(windows) * 8 // 10, len(windows) * 9 // 10])
