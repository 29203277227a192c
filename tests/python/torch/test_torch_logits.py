"""The logits processors of a quantized model's `generate`."""

import pytest
import torch
import transformers

import architectures
from onepass.torch import quantize

pytestmark = pytest.mark.usefixtures("no_grad")


def prepared(name):
    model = architectures.build(name, has_head=True)
    model.generation_config.update(
        suppress_tokens=[*range(10, 70), 70, 70, 10**6], begin_suppress_tokens=[5, 80]
    )
    model.generation_config.update(eos_token_id=2, pad_token_id=0, forced_eos_token_id=None)
    quantize(model)
    return model, {
        k: v for k, v in architectures.inputs_for(model, 9).items() if "decoder" not in k
    }


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_each_processor_searches_the_vocabulary_once(name):
    model, inputs = prepared(name)
    options = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    with torch.profiler.profile(record_shapes=True) as profile:
        found = model.generate(**inputs, min_new_tokens=4, max_new_tokens=4, **options)
    expected = torch.stack(found.logits)
    expected[..., 10:71] = expected[..., 2] = expected[0, :, [5, 80]] = -torch.inf
    assert torch.equal(torch.stack(found.scores), expected)
    searched = [e.input_shapes[0] for e in profile.events() if e.name == "aten::isin"]
    assert 3 <= searched.count([expected.shape[-1]]) <= 4  # Two may keep the least length.


def test_a_users_processor_gets_pytorchs_results():
    model, inputs = prepared("llama")
    tokens, wanted = torch.arange(-3, 9), torch.tensor([-2, 4, 4, 2**62])
    calls = [
        ((tokens, wanted), {}),
        ((tokens, wanted), {}),
        ((tokens, wanted + 1), {}),
        ((tokens[::2], wanted[:0]), {}),
        ((tokens, wanted), {"invert": True}),
        ((tokens[0], wanted), {}),
        ((tokens, 4), {}),
        ((tokens.view(3, 4), wanted), {}),
        ((tokens.float().requires_grad_(), wanted.float()), {}),
        ((tokens.to("meta"), wanted.to("meta")), {}),
    ]
    found = []

    class Searching(transformers.LogitsProcessor):
        def __call__(self, _tokens, scores):
            for args, named in calls:
                found.append(torch.isin(*args, **named))
            changed = wanted.clone()
            for _ in range(2):
                torch.isin(tokens, changed).fill_(True)
                found.append(torch.isin(tokens, changed))
                changed += 1
            found.append(model(**inputs).logits)
            return scores

    model.generate(**inputs, max_new_tokens=1, logits_processor=[Searching(), lambda _, x: x])
    expected = [torch.isin(*args, **named) for args, named in calls]
    expected += [torch.isin(tokens, wanted + step) for step in range(2)]
    torch.testing.assert_close(found, [*expected, model(**inputs).logits], atol=0, rtol=0)
