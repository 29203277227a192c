"""A tiny random model of any of Transformers' architectures, with inputs for it."""

import inspect

import torch
import transformers

IS_OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
"""Its layers may take other paths than the manual says."""
WIDTH, HEADS, VOCABULARY = 64, 4, 99
_SIZES = {
    WIDTH: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim emb_dim "
    "pooler_hidden_size true_hidden_size projection_size",
    96: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size d_inner",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok num_conv_pos_embedding_groups",
    HEADS: "num_attention_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts",
    WIDTH // HEADS: "head_dim d_kv query_pre_attn_scalar image_size",
    8: "patch_size rotary_dim num_mel_bins local_attention num_conv_pos_embeddings",
    6: "sliding_window max_source_positions window_size",
    VOCABULARY: "vocab_size decoder_vocab_size",
    128: "max_position_embeddings n_positions",
}
_SPECIAL = {
    **{name: {"pad_token_id": None} for name in ("phi", "stablelm")},  # Transformers 5.0 needs it.
    "modernbert": {"sliding_window": 4},
    "gemma2": {"attn_logit_softcapping": 2.0},
    "granite": {"residual_multiplier": 0.4, "attention_multiplier": 0.3},
    "dinov2": {"layerscale_value": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": WIDTH // HEADS},
    "mobilebert": {"intra_bottleneck_size": WIDTH},
    "helium": {"num_key_value_heads": HEADS},
    **{
        name: {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [2, 2]}
        for name in ("wav2vec2", "hubert", "wavlm", "data2vec-audio")
    },
}


def _config(name, options):
    kind = transformers.CONFIG_MAPPING[name]
    usual = kind()
    sizes = {
        key: size
        for size, keys in _SIZES.items()
        for key in keys.split()
        if key in vars(usual) and (vars(usual)[key] is not None or key == "num_key_value_heads")
    }
    for key, value in vars(usual).items():
        if key.endswith("token_id") and value is not None:
            sizes[key] = 2 if key == "eos_token_id" else 1
    if len(kinds := sorted({*(getattr(usual, "layer_types", None) or ())})) == 2:
        sizes["layer_types"] = kinds[:: -1 if name != "modernbert" else 1]
    if name == "t5":
        sizes["decoder_start_token_id"] = 0
    return kind(**sizes | _SPECIAL.get(name, {}) | options)


def build(name, has_head=False, **options):
    """Its weights are large enough for attention to be sharp, so that a wrong mask shows."""
    config = _config(name, options)
    kind = {"siglip_text_model": transformers.SiglipTextModel}.get(name)
    generator = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        speaks = name == "whisper"
        generator = getattr(
            transformers, f"AutoModelFor{'SpeechSeq2Seq' if speaks else 'Seq2SeqLM'}"
        )
    auto = generator if has_head else transformers.AutoModel
    torch.manual_seed(0)
    model = auto.from_config(config) if kind is None else kind(config)
    with torch.no_grad():
        for module in model.modules():
            is_conv1d = type(module).__name__ == "Conv1D"
            for weight in module.parameters(recurse=False):
                if weight.dim() == 2 and (isinstance(module, torch.nn.Linear) or is_conv1d):
                    weight.normal_(0, weight.shape[not is_conv1d] ** -0.5)
                elif isinstance(module, torch.nn.Embedding):
                    weight.normal_()
                elif weight.dim() == 1:
                    weight.add_(torch.randn_like(weight), alpha=0.1)
        for module in model.modules():  # T5 leaves the scale of its scores to its weights.
            if hasattr(module, "key_value_proj_dim"):
                module.q.weight.mul_(0.25)
    return model.eval()


def inputs_for(model, length=19):
    """Three samples. Texts are padded on the right."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (3, length), generator=generator)
    name = model.main_input_name
    if name == "input_ids":
        mask = torch.arange(length) < torch.tensor([[length], [length - 3], [5]])
        inputs = {name: tokens, "attention_mask": mask.long()}
    else:
        shape = {"pixel_values": (3, 3, 16, 16), "input_values": (3, 80)}.get(name, (3, 8, 12))
        inputs = {name: torch.randn(shape, generator=generator)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tokens[:, :7]
    return inputs
