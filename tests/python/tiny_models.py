"""A tiny random model of each family, with inputs for it."""

import torch
import transformers

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
HEADS = SIZES | {"num_attention_heads": 4}
TEXT = HEADS | {"vocab_size": 99}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 12, "pad_token_id": 0, "eos_token_id": None}
T5 = {"vocab_size": 99, "d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
BART = {"vocab_size": 99, "d_model": 48, "encoder_layers": 1, "decoder_layers": 2}
BART |= {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
BART |= {f"{side}_ffn_dim": 80 for side in ("encoder", "decoder")}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SPEECH = {"num_mel_bins": 8, "max_source_positions": 6, "begin_suppress_tokens": None}
IMAGES = HEADS | {"image_size": 16, "patch_size": 8}

FAMILIES = {
    "bert": ("BertForMaskedLM", TEXT),
    "distilbert": ("DistilBertModel", TEXT | {"hidden_dim": 80}),
    "mpnet": ("MPNetModel", TEXT),
    "vit": ("ViTModel", IMAGES),
    "dinov2": ("Dinov2Model", IMAGES),
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", TEXT | TOKENS),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan-t5": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    "bart": ("BartForConditionalGeneration", BART),
    "whisper": ("WhisperForConditionalGeneration", BART | TOKENS | SPEECH),
}


def tiny(family):
    name, sizes = FAMILIES[family]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes)).eval()


def inputs_for(model):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, 99, (2, 7), generator=generator)
    name = model.main_input_name
    if name == "input_ids":
        mask = torch.ones_like(tokens)
        mask[1, 5:] = 0
        inputs = {name: tokens, "attention_mask": mask}
    else:
        shape = (2, 3, 16, 16) if name == "pixel_values" else (2, 8, 12)
        inputs = {name: torch.randn(shape, generator=generator).to(model.dtype)}
    return inputs | (
        {"decoder_input_ids": tokens[:, :3]} if model.config.is_encoder_decoder else {}
    )


def saved_bert(folder, name="BertModel", **options):
    """Writes one with a tokenizer for the letters a to e, and returns the folder's name."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    config = transformers.BertConfig(**TEXT, initializer_range=0.1, **options)
    getattr(transformers, name)(config).save_pretrained(folder)
    return str(folder)


def result_of(model):
    return model(**inputs_for(model))[0]
