"""Tiny `transformers` models of many families, with random configs and batches that suit them."""

import copy
import itertools
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers as hf

VOCABULARY, IMAGE_TOKEN, VISION_START = 37, 36, 35
WIDTH, PIXELS = 16, 8

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODER = _SIZES | {"intermediate_size": 24}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _ENCODER | _TOKENS | {"max_position_embeddings": 32}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_VISION = _ENCODER | {"image_size": PIXELS, "patch_size": 4}
_T5 = _TOKENS | {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
_BART = _TOKENS | {"d_model": WIDTH, "max_position_embeddings": 32, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}


def _text(script, step):
    tokens = 3 + script.integers(VISION_START - 3, step.rows, step.length)
    if not script.case.options.get("padded"):
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[1:, -1] = 0
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask,
        "labels": tokens.where(mask > 0, -100),
    }


def _images(script, step):
    pixels = script.floats(step.rows, 3, PIXELS, PIXELS)
    return {"pixel_values": pixels, "labels": script.integers(2, step.rows)}


def _audio(script, step):
    samples = script.floats(step.rows, 16 + 4 * step.length)
    return {"input_values": samples, "labels": script.integers(2, step.rows)}


def _with_prefix(batch, prefix):
    tokens = batch["input_ids"]
    start = tokens.new_tensor(prefix).expand(len(tokens), -1)
    starts = {"input_ids": start, "attention_mask": start * 0 + 1, "labels": start * 0 - 100}
    return {name: torch.cat([starts[name], x], 1) for name, x in batch.items()}


def _llava_batch(script, step):
    pixels = script.floats(step.rows, 3, PIXELS, PIXELS)
    return _with_prefix(_text(script, step), [IMAGE_TOKEN] * 4) | {"pixel_values": pixels}


def _qwen2_vl_batch(script, step):
    batch = _with_prefix(_text(script, step), [VISION_START, IMAGE_TOKEN, IMAGE_TOKEN])
    return batch | {
        "pixel_values": script.floats(step.rows * 8, 3 * 2 * 2 * 2),
        "image_grid_thw": batch["input_ids"].new_tensor([[1, 2, 4]] * step.rows),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).int(),
    }


@dataclass(frozen=True)
class Family:
    head: str  # as in AutoModelFor<head>
    config: dict
    batch: object = _text
    choices: dict = field(default_factory=dict)  # the values that a config's entry may take
    changed: dict = field(default_factory=lambda: {"output_hidden_states": True})
    droppable: str | None = None  # the layers that LayerDrop skips
    excludes: tuple[str, ...] = ()


def _decoder(config=_DECODER, **more):
    choices = {"tie_word_embeddings": [False, True], "attn_implementation": ["sdpa", "eager"]}
    return Family("CausalLM", config | more, choices=choices)


def _experts(**more):
    choices = {"experts_implementation": ["eager", "batched_mm"]}
    changed = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return Family("CausalLM", _EXPERTS | more, _text, choices, changed, excludes=("autocast",))


FAMILIES = {
    "llama": _decoder(),
    "mistral": _decoder(sliding_window=3),
    "qwen2": _decoder(),
    "qwen3": _decoder(),
    "gemma": _decoder(),
    "gemma2": Family("CausalLM", _DECODER | {"sliding_window": 3}),
    "olmo2": _decoder(),
    "phi": _decoder(_TEXT),
    "phi3": _decoder(_TEXT),
    "gpt2": _decoder(_TEXT),
    "gpt_neox": _decoder(_TEXT),
    "gpt_bigcode": _decoder(_TEXT),
    "falcon": _decoder(_TEXT),
    "bloom": Family("CausalLM", _SIZES | _TOKENS),
    "opt": Family(
        "CausalLM",
        _TEXT | {"num_hidden_layers": 2, "ffn_dim": 24, "word_embed_proj_dim": 8, "layerdrop": 0.4},
        droppable="model.decoder.layers",
    ),
    "mixtral": _experts(num_local_experts=3),
    "qwen3_moe": _experts(num_experts=3),
    "olmoe": _experts(num_experts=3),
    "bert": Family("MaskedLM", _TEXT, choices={"attn_implementation": ["sdpa", "eager"]}),
    "roberta": Family("MaskedLM", _TEXT),
    "albert": Family("MaskedLM", _TEXT | {"embedding_size": 8, "num_hidden_layers": 2}),
    "distilbert": Family("MaskedLM", _TEXT | {"hidden_dim": 24}),
    "electra": Family("MaskedLM", _TEXT | {"embedding_size": 8}),
    "t5": Family("Seq2SeqLM", _T5 | {"decoder_start_token_id": 0}),
    "bart": Family("Seq2SeqLM", _BART),
    "vit": Family("ImageClassification", _VISION, _images),
    "dinov2": Family("ImageClassification", _VISION, _images),
    "resnet": Family(
        "ImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
        _images,
        excludes=("autocast",),
    ),
    "wav2vec2": Family(
        "AudioClassification",
        _ENCODER
        | {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [4], "classifier_proj_size": 8}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        | {"layerdrop": 0.4, "mask_time_length": 2},
        _audio,
        {"mask_time_prob": [0.0, 0.3]},
        droppable="wav2vec2.encoder.layers",
    ),
    "llava": Family(
        "ImageTextToText",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
        _llava_batch,
    ),
    "qwen2_vl": Family(
        "ImageTextToText",
        {
            "text_config": _TEXT
            | {"num_key_value_heads": 1}
            | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "embed_dim": WIDTH, "hidden_size": WIDTH}
            | {"num_heads": 2, "patch_size": 2, "mlp_ratio": 1},
            "image_token_id": IMAGE_TOKEN,
            "vision_start_token_id": VISION_START,
        },
        _qwen2_vl_batch,
    ),
}


def is_installed(name):
    return name in hf.CONFIG_MAPPING


def generates(name):
    return FAMILIES[name].head in ("CausalLM", "Seq2SeqLM")


def _without_dropout(config):
    """A model's own dropout masks cannot be replayed. LayerDrop's decisions can."""
    for name, x in vars(config).items():
        if isinstance(x, hf.PreTrainedConfig):
            _without_dropout(x)
        elif ("dropout" in name or "pdrop" in name) and isinstance(x, float):
            setattr(config, name, 0.0)
    return config


class Transformer:
    """Drives a `transformers` model for a script. `composed.Composed` has the same methods."""

    def __init__(self, case):
        self.family, options = FAMILIES[case.model], dict(case.options)
        del options["padded"]
        checkpoints = options.pop("checkpoints")
        settings = copy.deepcopy(self.family.config) | options
        config = _without_dropout(hf.AutoConfig.for_model(case.model, **settings))
        self.model = getattr(hf, f"AutoModelFor{self.family.head}").from_config(config)
        if checkpoints and self.model.supports_gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.layers, self.ran = [], set()
        if self.family.droppable:
            self.layers = self.model.get_submodule(self.family.droppable)
        for index, layer in enumerate(self.layers):
            layer.register_forward_hook(lambda *_, index=index, ran=self.ran: ran.add(index))

    def arguments(self, script, step):
        return self.family.batch(script, step)

    def call(self, script, arguments):
        """The reference skips the layers that the run under test skipped."""
        if not self.layers:
            return self.model(**arguments)
        if script.is_replay:
            numbers = itertools.cycle(script.replayed("layers that ran").float())
            with mock.patch("torch.rand", lambda *_: next(numbers)):
                return self.model(**arguments)
        self.ran.clear()
        result = self.model(**arguments)
        script.note(
            "layers that ran", torch.tensor([k in self.ran for k in range(len(self.layers))])
        )
        return result

    def call_part(self, script, step):
        if self.family.batch in (_images, _audio):
            return script.call(step)
        return self.model.get_input_embeddings()(_text(script, step)["input_ids"])

    def change(self, script):
        self.model.config.update(self.family.changed)
