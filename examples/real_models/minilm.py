"""all-MiniLM-L6-v2 on add + LayerNorm."""

from collections.abc import Callable, Sequence
from typing import Any

import transformers

import onepass
from timing import Side, compare, load


def rewire(side: Side, *, fused: bool) -> None:
    """Times BERT's LayerNorms with the adds before them; `fused` swaps them."""

    def add_norm(block: Any) -> Callable[[Any, Any], Any]:
        norm = block.LayerNorm

        def stock(update: Any, x: Any) -> Any:
            return norm(update + x)

        def ours(update: Any, x: Any) -> Any:
            return onepass.add_layer_norm(
                update, x, norm.weight, norm.bias, epsilon=norm.eps, return_sum=False
            )

        return lambda hidden, x: side.clock(ours if fused else stock, block.dense(hidden), x)

    for layer in side.model.encoder.layer:
        for block in (layer.attention.output, layer.output):
            block.forward = add_norm(block)
    first = side.model.embeddings.LayerNorm
    forward = (
        (lambda x: onepass.layer_norm(x, first.weight, first.bias, epsilon=first.eps))
        if fused
        else first.forward
    )
    first.forward = lambda x: side.clock(forward, x)


def run(sentences: Sequence[str]) -> bool:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    print(f"{name}: add + LayerNorm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(list(sentences), return_tensors="pt", padding=True, truncation=True)
    mask = batch["attention_mask"][..., None]

    def embed(model: Any) -> Any:
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    stock, ours = (load(transformers.AutoModel, name) for _ in range(2))
    untouched = embed(stock.model)
    rewire(stock, fused=False)
    rewire(ours, fused=True)
    difference = float((compare(stock, ours, embed)[1] - untouched).abs().max())
    print(f"  embeddings differ by at most {difference:.1e}")
    return difference <= 1e-4
