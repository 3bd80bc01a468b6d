"""Shrinks the default configuration of any transformers model, by the names of its fields."""

import copy
import dataclasses
import re

from transformers import PreTrainedConfig

VOCAB_SIZE, FIRST_SPECIAL_ID, LAYERS, WINDOW = 311, 250, 2, 7

_DEPTH = (
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth|num_blocks|(en|de)coder_num_\w*layers"
)
_HEADS = r"\w*(attention_heads|num_heads|n_heads?)|num_query_heads"
_KEY_HEADS = r"\w*(key_value_heads|kv_heads|kv_n_heads)"
_WIDTH = (
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim|d_model)|n_embd|dim|emb_dim|embedding_(size|dim)"
    r"|word_embed_proj_dim|projection_dim|output_dim|hidden_size_global"
)
# The first pattern that matches a field's name gives its largest value.
_LIMITS = {
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_ff|d_inner|dff|n_inner": 64,
    r"\w*vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|codebook_size": 512,
    r"\w*experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|num_kv_shared_layers|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_window_size": WINDOW,
    r"local_attention|attention_chunk_size|index_topk|(mamba_)?chunk_size": 8,
    r"\w+_lora_rank|mamba_d_state|(ssm_)?state_size|linear_\w*head_dim": 16,
    r"linear_num_\w*heads": 2,
    r"max_source_positions": 24,
    r"attn_layer_period|expert_layer_period": 2,
    r"attn_layer_offset|expert_layer_offset": 1,
}
# What the rules do not find, and what well-known checkpoints switch on.
_GEMMA4_TEXT = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_bidirectional_attention": "vision",
}
_NEEDS = {
    "gemma4_text": _GEMMA4_TEXT,
    "gemma4_unified_text": _GEMMA4_TEXT,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": None},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "glm5_next_text": {"index_kpool": 2},
    "llama4_vision_model": {"projector_input_dim": 64, "projector_output_dim": 64}
    | {"intermediate_size": 256, "vision_output_dim": 64},
    "blip-2": {"num_query_tokens": 4, "image_token_index": FIRST_SPECIAL_ID},
    "llava_next": {"image_grid_pinpoints": [[56, 56]]},
    "llava_onevision": {"image_grid_pinpoints": [[56, 56]]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    # Random weights predict sounds so long that they would take gigabytes.
    "vits": {"speaking_rate": 1e6, "use_stochastic_duration_prediction": False},
    "fastspeech2_conformer": {"speaking_speed": 0.05},
    "xmod": {"default_language": "en_XX"},
    "chameleon": {"vocabulary_map": {"<image>": FIRST_SPECIAL_ID}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
}


def _is(pattern, name):
    return re.fullmatch(pattern, name) is not None


def _given_fields(config):
    """Without those that the class derives from the others, which it must derive again."""
    try:
        plain = vars(type(config)())
    except Exception:
        plain = {}
    fields, derived = {}, {}
    for field in dataclasses.fields(config):
        if field.name in vars(config) and field.init:
            value = vars(config)[field.name]
            is_derived = field.default is None and (
                isinstance(value, PreTrainedConfig) or plain.get(field.name) == value
            )
            (derived if is_derived else fields)[field.name] = value
    return fields, derived


def _fewer_layers(fields):
    """Keeps a layer of each kind, from the lists that have an entry for each layer."""
    depths = {n: v for n, v in fields.items() if _is(_DEPTH, n) and type(v) is int and v > LAYERS}
    changes = dict.fromkeys(depths, LAYERS)
    for name, depth in depths.items():
        lists = {n: v for n, v in fields.items() if isinstance(v, list | tuple) and len(v) == depth}
        kinds = [str([v[i] for v in lists.values()]) for i in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:3]
        if fields.get("num_kv_shared_layers"):
            kept = kept * 2
        elif kinds[kept[-1]] != kinds[-1] or len(kept) == 1:
            kept.append(depth - 1)
        if lists:
            changes |= {name: len(kept)} | {n: [v[i] for i in kept] for n, v in lists.items()}
    return changes


def _narrower(name, value, fields, width, heads):
    if _is(_KEY_HEADS, name):
        has_groups = any(_is(_HEADS, n) and type(v) is int and v > value for n, v in fields.items())
        return min(value, heads // 2 if has_groups else heads)
    if _is(_HEADS, name):
        return heads
    if _is(_WIDTH, name):
        return width
    if name == "mamba_d_ssm":
        return 2 * width
    if name in ("mamba_d_head", "mamba_head_dim") or (name == "head_dim" and "expand" in fields):
        return 2 * width // heads
    if name == "rotary_dim":
        return width // heads // 2
    if name == "d_kv" or (name == "head_dim" and "qk_rope_head_dim" not in fields):
        return width // heads
    return value


def shrink(config, width, heads, special_ids=None):
    """A copy with few layers and a small vocabulary. A `width` of None keeps widths and heads."""
    special_ids = {} if special_ids is None else special_ids
    given, derived = _given_fields(config)
    fields = given | derived
    changes = _fewer_layers(fields)
    # The widths, heads and image of a pyramid depend on each other.
    is_pyramid = "depths" in fields
    width = None if is_pyramid else width
    for name, value in fields.items():
        limit = next((most for pattern, most in _LIMITS.items() if _is(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            changes[name] = shrink(value, width, heads, special_ids)
        elif _is(r"\w*token_(id|index)|\w*(pad|padding)_(idx|index)", name) and value is not None:
            first = value[0] if isinstance(value, list | tuple) else value
            if type(first) is int and first >= FIRST_SPECIAL_ID:
                changes[name] = special_ids.setdefault(first, FIRST_SPECIAL_ID + len(special_ids))
        elif name == "depths":
            changes[name] = [min(depth, LAYERS) for depth in value]
        elif type(value) is not int or name in changes:
            continue
        elif limit is not None:
            changes[name] = min(value, limit)
        elif name == "max_position_embeddings":
            changes[name] = min(max(value, 128), 4096)
        elif name == "image_size" and type(fields.get("patch_size")) is int and not is_pyramid:
            changes[name] = min(value, max(4 * fields["patch_size"], 32))
        elif width is not None and (new := _narrower(name, value, fields, width, heads)) != value:
            changes[name] = new
    # Some defaults leave out a value that only a checkpoint has.
    unset = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
    unset |= {"pad_token_id": 0, "vocab_size": VOCAB_SIZE}
    if width is not None:
        unset |= {"head_dim": width // heads, "num_key_value_heads": heads}
    changes |= {name: value for name, value in unset.items() if fields.get(name, 0) is None}
    if fields.get("num_kv_shared_layers"):
        changes["num_kv_shared_layers"] = changes["num_hidden_layers"] // 2
    if "upsample_groups" in fields:
        changes["upsample_groups"] = 1
    if "mm_tokens_per_image" in fields:
        changes["mm_tokens_per_image"] = 4
    changes |= _NEEDS.get(config.model_type, {})
    return type(config)(**copy.deepcopy(given | changes))
