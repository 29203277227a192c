"""The peers that run a model in an engine of their own."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onepass.bench._models.contenders import Build, Contender, Runner
from onepass.bench._models.workloads import EMBEDDING, NEW_TOKENS, Case, Inputs, Workload


def _openvino(workload: Workload, folder: Path) -> Build | None:
    """With NNCF's static int8, which needs the calibration data."""
    if not isinstance(workload.model, Path):
        return None
    # Without this package, both fall back on a stub that reports nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import nncf
    import openvino

    core = openvino.Core()
    model = core.read_model(workload.model)
    names = [value.any_name for value in model.inputs]
    rows = [
        {name: batch[name][row : row + 1] for name in names}
        for batch in workload.calibration
        for row in range(len(batch[names[0]]))
    ]
    kind = nncf.ModelType.TRANSFORMER
    model = nncf.quantize(model, nncf.Dataset(rows), model_type=kind, subset_size=len(rows))
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    def build(threads: int) -> Runner:
        options = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        request = core.compile_model(model, "CPU", options).create_infer_request()
        size = (folder / "model.bin").stat().st_size
        return Runner(size, lambda inputs: request.infer({n: inputs[n] for n in names})[0])

    return build


def _real_tokens(inputs: Inputs, name: str = "input_ids") -> list[list[int]]:
    pairs = zip(inputs[name], inputs["attention_mask"], strict=True)
    return [row[mask == 1].tolist() for row, mask in pairs]


def _ctranslate2(workload: Workload, folder: Path) -> Build | None:
    """For text embeddings, and for models that generate."""
    model = workload.model
    if isinstance(model, Path) or model.main_input_name not in ("input_ids", "input_features"):
        return None
    if not (model.can_generate() or workload.metric is EMBEDDING):
        return None
    import ctranslate2
    import transformers

    converter = ctranslate2.converters.TransformersConverter(workload.name)
    path = converter.convert(str(folder / "model"), quantization="int8_float32")
    size = Path(path, "model.bin").stat().st_size
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.name)

    def words(inputs: Inputs) -> list[list[str]]:
        return [tokenizer.convert_ids_to_tokens(row) for row in _real_tokens(inputs)]

    def encoder(threads: int) -> Runner:
        engine = ctranslate2.Encoder(path, intra_threads=threads)
        return Runner(
            size, lambda x: np.asarray(engine.forward_batch(_real_tokens(x)).last_hidden_state)
        )

    def generator(threads: int) -> Runner:
        engine = ctranslate2.Generator(path, intra_threads=threads)

        def generation(case: Case) -> Callable[[], Any]:
            (prompt,) = words(case.inputs)
            options = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS, "beam_size": case.beams}
            options["include_prompt_in_result"] = False
            if case.resumes:  # It keeps the cache of a static prompt.
                return partial(
                    engine.generate_batch, [prompt[-1:]], static_prompt=prompt[:-1], **options
                )
            return partial(engine.generate_batch, [prompt], **options)

        return Runner(size, lambda x: np.asarray(engine.forward_batch(_real_tokens(x))), generation)

    def translator(threads: int) -> Runner:
        engine = ctranslate2.Translator(path, intra_threads=threads)
        lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}
        return Runner(
            size,
            lambda _: None,
            lambda c: partial(
                engine.translate_batch, words(c.inputs), beam_size=c.beams, **lengths
            ),
        )

    def whisper(threads: int) -> Runner:
        engine = ctranslate2.models.Whisper(path, intra_threads=threads)
        task = ["<|en|>", "<|transcribe|>"] if engine.is_multilingual else []
        prompt = ["<|startoftranscript|>", *task, "<|notimestamps|>"]
        # It makes at most half of max_length.
        options = {"max_length": 2 * NEW_TOKENS, "suppress_tokens": [-1, tokenizer.eos_token_id]}

        def generation(case: Case) -> Callable[[], Any]:
            features = ctranslate2.StorageView.from_array(case.inputs["input_features"])
            return partial(engine.generate, features, [prompt], beam_size=case.beams, **options)

        return Runner(size, lambda _: None, generation)

    if model.config.is_encoder_decoder:
        return translator if model.main_input_name == "input_ids" else whisper
    return generator if model.can_generate() else encoder


def _write_gguf(model: Any, file: Path) -> None:
    """A Llama or a Qwen3 in float16. It has no vocabulary, as it is given tokens."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, model.config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    for name, parameter in model.named_parameters():
        values, kind = parameter.detach().numpy(), gguf.GGMLQuantizationType.F32
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # Its rotary embedding pairs neighbours, where Transformers pairs the halves of a head.
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 2:
            kind = gguf.GGMLQuantizationType.F16
        own = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(own, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_cpp(kind: str, workload: Workload, folder: Path) -> Build | None:
    """Its own quantizer writes this kind of file, without an importance matrix."""
    config = getattr(workload.model, "config", None)
    if config is None or config.model_type not in ("llama", "qwen3"):
        return None
    if config.rope_parameters["rope_type"] != "default" or (
        kind != "Q8_0" and workload.weights == "int8"
    ):
        return None
    import llama_cpp

    floats, file = folder / "floats.gguf", folder / "model.gguf"
    _write_gguf(workload.model, floats)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    llama_cpp._logger.set_verbose(False)
    if status := llama_cpp.llama_model_quantize(bytes(floats), bytes(file), options):
        raise RuntimeError(f"llama_model_quantize returned {status}")
    floats.unlink()
    context = NEW_TOKENS + max(case.inputs["input_ids"].size for case in workload.cases)

    def build(threads: int) -> Runner:
        # Flash attention is the faster form and llama.cpp's default, but not its Python class's.
        engine = llama_cpp.Llama(
            str(file),
            n_ctx=context,
            n_batch=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            verbose=False,
        )
        batch = llama_cpp.llama_batch_init(engine.n_batch, 0, 1)

        def decode(tokens: list[int], start: int, wanted: int) -> Any:
            """The logits of the last few tokens. The Python class would copy them, slowly."""
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(engine.ctx), 0, start, -1)
            batch.n_tokens = len(tokens)
            for i, token in enumerate(tokens):
                batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, start + i, 1
                batch.seq_id[i][0], batch.logits[i] = 0, i >= len(tokens) - wanted
            if status := llama_cpp.llama_decode(engine.ctx, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            logits = llama_cpp.llama_get_logits(engine.ctx)
            return np.ctypeslib.as_array(logits, (wanted, config.vocab_size))

        def forward(inputs: Inputs) -> Any:
            tokens = _real_tokens(inputs)[0]
            return decode(tokens, 0, len(tokens))[None]

        def generation(case: Case) -> Callable[[], None] | None:
            """It has no beam search, and one cache, which holds the case that was prepared last."""
            if not case.resumes:
                return None
            *prompt, last = _real_tokens(case.inputs)[0]
            decode(prompt, 0, 1)

            def generate() -> None:
                token = last
                for place in range(len(prompt), len(prompt) + NEW_TOKENS):
                    token = int(decode([token], place, 1).argmax())

            return generate

        return Runner(file.stat().st_size, forward, generation)

    return build


ENGINES: dict[str, Contender] = {
    "OpenVINO": _openvino,
    "CTranslate2": _ctranslate2,
    "llama.cpp": partial(_llama_cpp, "Q8_0"),
    **{f"llama.cpp {kind}": partial(_llama_cpp, kind) for kind in ("Q4_0", "Q4_K_M", "IQ4_XS")},
}
