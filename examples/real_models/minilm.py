"""all-MiniLM-L6-v2 on add + LayerNorm."""

from collections.abc import Sequence
from typing import Any

import transformers

from timing import compare, load


def run(sentences: Sequence[str]) -> bool:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    print(f"{name}: add + LayerNorm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(list(sentences), return_tensors="pt", padding=True, truncation=True)
    mask = batch["attention_mask"][..., None]

    def embed(model: Any) -> Any:
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    before, after = compare(load(transformers.AutoModel, name), embed)
    difference = float((after - before).abs().max())
    print(f"  embeddings differ by at most {difference:.1e}")
    return difference <= 1e-4
