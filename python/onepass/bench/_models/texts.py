"""Whole jobs from text to embeddings or scores, as Sentence Transformers does them."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import transformers

from onepass.bench._models import data

_BATCH, _LONGEST = 32, 256


class TextJob(NamedTuple):
    source: str
    """The model's name or folder."""
    tokenizer: Any
    queries: list[str]
    """For a reranker, one for each text."""
    texts: list[str]

    @property
    def name(self) -> str:
        return "predict" if self.queries else "encode"

    def in_pytorch(self, model: Any) -> Callable[[], Any]:
        """`SentenceTransformer.encode` or `CrossEncoder.predict`, around this model."""
        import sentence_transformers as library

        kind = library.CrossEncoder if self.queries else library.SentenceTransformer
        wrapper = kind(self.source, device="cpu")
        for parent in list(wrapper.modules()):
            for name, child in parent._modules.items():
                if isinstance(child, transformers.PreTrainedModel):
                    parent._modules[name] = model
        inputs = list(zip(self.queries, self.texts, strict=True)) if self.queries else self.texts
        return lambda: getattr(wrapper, self.name)(inputs, batch_size=_BATCH)

    def in_batches(self, forward: Callable[[Any], Any]) -> None:
        """The same steps for another engine: sort by length, tokenize, run and pool."""
        order = sorted(range(len(self.texts)), key=lambda index: -len(self.texts[index]))
        options = {"padding": True, "truncation": True, "max_length": _LONGEST}
        for start in range(0, len(order), _BATCH):
            columns = filter(None, (self.queries, self.texts))
            batch = [[column[i] for i in order[start : start + _BATCH]] for column in columns]
            inputs = dict(self.tokenizer(*batch, return_tensors="np", **options))
            if (y := forward(inputs)).ndim == 3:
                np.matmul(inputs["attention_mask"][:, None].astype(np.float32), y)


def text_job(source: str, tokenizer: Any, *, pairs: bool) -> TextJob | None:
    """64 sentences. None unless Sentence Transformers is installed."""
    if importlib.util.find_spec("sentence_transformers") is None:
        return None
    texts = data.sentences()[200:264]
    return TextJob(source, tokenizer, ["how are exceptions handled"] * len(texts) * pairs, texts)
