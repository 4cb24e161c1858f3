"""An architecture's default config, shrunk field by field."""

import copy
import re

import transformers as hf

WIDTH, TOWER_WIDTH = 128, 32  # of the language model, and of everything else
CONTEXT, WINDOW = 4096, 24
WAVELENGTH = 100.0  # a rotary base so short that every position shows

_TEXT_CONFIGS = ("text_config", "decoder")
_DERIVED = ("per_layer_config", "qk_head_dim", "transformers_version", "conv_output_size")
_TOKEN_FIELD = re.compile(r"_?(\w+?)(?:_token_id|_token_index|_id)")


def _table(sizes):
    return {name: size for names, size in sizes.items() for name in names.split()}


_EXPERTS = {
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size": 64,
}
_TEXT = _table(
    {
        "hidden_size d_model word_embed_proj_dim": WIDTH,
        "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim": 192,
        "num_hidden_layers encoder_layers decoder_layers max_window_layers": 2,
        "num_attention_heads encoder_attention_heads decoder_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim query_pre_attn_scalar": 32,
        "max_position_embeddings": CONTEXT,
        "dense_intermediate_size intermediate_size_mlp": 192,
        "swa_num_attention_heads num_sliding_attention_heads": 4,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 32,
        "sliding_window_size attention_chunk_size": WINDOW,
        "hc_lowrank loop_gate_rank": 16,
        "linear_key_head_dim linear_value_head_dim linear_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads linear_num_heads": 4,
        "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim": 32,
        "index_head_dim indexer_head_dim": 64,
        "index_n_heads indexer_n_heads": 16,  # with few, their scores tie at zero
        "index_topk indexer_budget": 64,
        **_EXPERTS,
    }
)
_TOWER = _table(
    {
        "hidden_size embed_dim d_model encoder_hidden_size projection_dim output_channels": TOWER_WIDTH,
        "intermediate_size encoder_ffn_dim mlp_dim projector_hidden_size downsample_hidden_size": 64,
        "num_hidden_layers depth encoder_layers": 2,
        "num_attention_heads num_key_value_heads num_heads attention_heads encoder_attention_heads": 2,
        "projection_intermediate_size projection_hidden_dim alignment_intermediate_size": 64,
        "head_dim": 16,
        "out_hidden_size text_hidden_size output_dim output_proj_dims adapter_out_dim": WIDTH,
        **_EXPERTS,
    }
)


def make_config(model_type, recipe, tokenizer):
    default = hf.AutoConfig.for_model(model_type)
    overrides = {"text_config": recipe.text, "vision_config": recipe.vision}
    overrides = {name: fields for name, fields in overrides.items() if fields} | recipe.config
    overrides |= {name: tokenizer.convert_tokens_to_ids(tokens) for name, tokens in recipe.ids.items()}
    ids = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id, "pad": tokenizer.pad_token_id}
    ids |= dict.fromkeys(("decoder_start", "forced_eos"), tokenizer.eos_token_id)
    ids |= {name: tokenizer.convert_tokens_to_ids(token) for name, token in (recipe.tokens | recipe.named).items()}
    is_text = default.get_text_config() is default
    fields = _shrunk(default, copy.deepcopy(overrides), ids, len(tokenizer), is_text)
    if "vocabulary_map" in fields:
        fields["vocabulary_map"] = dict(sorted(tokenizer.get_vocab().items()))
    return type(default)(**fields)


def _shrunk(config, overrides, ids, vocabulary, is_text):
    """The fields of `config`, small. An override with a `model_type` replaces the nested default."""
    fields = {name: value for name, value in config.to_dict().items() if name not in _DERIVED}
    depth = fields.get("num_hidden_layers")
    sizes = _TEXT if is_text else _TOWER
    for name, value in fields.items():
        token = _TOKEN_FIELD.fullmatch(name)
        if token and token[1] in ids:
            fields[name] = ids[token[1]]
        elif name in sizes and type(value) is int and value:
            fields[name] = sizes[name]
        elif name in ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"):
            fields[name] = vocabulary
    if is_text:
        _shorten_attention(fields, overrides.pop("rope", {}))
    if "deepstack_visual_indexes" in fields:
        fields["deepstack_visual_indexes"] = [0, 1]
    for name in ("fullatt_block_indexes", "global_attn_indexes"):
        if name in fields:
            fields[name] = [1]
    for name in config.sub_configs:
        nested, changes = getattr(config, name, None), overrides.pop(name, {})
        if "model_type" in changes:
            nested = hf.AutoConfig.for_model(changes["model_type"])
        if nested is not None:
            fields[name] = _shrunk(nested, changes, ids, vocabulary, name in _TEXT_CONFIGS)
    return _with_fewer_layers(fields, overrides, depth)


def _shorten_attention(fields, rope_changes):
    if "sliding_attention" in (fields.get("layer_types") or ()):
        fields["sliding_window"] = WINDOW
    rope = fields.get("rope_parameters") or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and "rope_theta" in settings:
            settings.update({"rope_theta": WAVELENGTH} | rope_changes)


def _with_fewer_layers(fields, overrides, old_depth):
    """Cut each list that has an entry for each layer, so that every kind of layer is left."""
    if "layer_types" in overrides:
        fields["num_hidden_layers"] = len(overrides["layer_types"])
    depth = overrides.get("num_hidden_layers", fields.get("num_hidden_layers"))
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == old_depth and old_depth > 4:
            fields[name] = (list(dict.fromkeys(value)) * depth)[:depth]
    return fields | overrides
