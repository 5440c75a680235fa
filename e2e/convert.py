"""Writes a Llama or GPT-2 checkpoint as a GGUF file for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the checkpoint's bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Weights = NDArray[np.float32]

# GPT-2 is not tuned for chat, and answers only when shown how.
GPT2_CHAT_TEMPLATE = (
    "Q: What is the capital of Italy?\nA: Rome\nQ: What is the capital of Japan?\nA: Tokyo\n"
    "{% for message in messages %}"
    "{{ 'A' if message.role == 'assistant' else 'Q' }}: {{ message.content }}\n"
    "{% endfor %}A:"
)


def describe_llama(writer: gguf.GGUFWriter, shape: dict[str, Any]) -> None:
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_rope_freq_base(shape["rope_theta"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])


def describe_gpt2(writer: gguf.GGUFWriter, shape: dict[str, Any]) -> None:
    writer.add_context_length(shape["n_positions"])
    writer.add_block_count(shape["n_layer"])
    writer.add_embedding_length(shape["n_embd"])
    writer.add_feed_forward_length(4 * shape["n_embd"])
    writer.add_head_count(shape["n_head"])
    writer.add_layer_norm_eps(shape["layer_norm_epsilon"])
    writer.add_chat_template(GPT2_CHAT_TEMPLATE)


def add_tokenizer(writer: gguf.GGUFWriter, source: Path, splitter: str) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    by_id = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def pair_rotary_rows(weights: Weights, head_size: int) -> Weights:
    """Transformers keeps each head's rotary halves apart; llama.cpp interleaves them."""
    rows = np.arange(len(weights))
    within = rows % head_size
    return weights[rows - within + within // 2 + within % 2 * (head_size // 2)]


def rename(names: gguf.TensorNameMap, name: str) -> str:
    layer, kind = name.rsplit(".", 1)
    return f"{names[layer]}.{kind}"


def llama_tensors(stored: dict[str, Weights], shape: dict[str, Any]) -> dict[str, Weights]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape["num_hidden_layers"])
    head_size = shape["hidden_size"] // shape["num_attention_heads"]
    tensors = {}
    for name, weights in stored.items():
        rotary = name.endswith(("q_proj.weight", "k_proj.weight"))
        tensors[rename(names, name)] = pair_rotary_rows(weights, head_size) if rotary else weights
    return tensors


def gpt2_tensors(stored: dict[str, Weights], shape: dict[str, Any]) -> dict[str, Weights]:
    """Leaves out the causal masks, and turns each block's matrices, which are kept transposed."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, shape["n_layer"])
    return {
        rename(names, name): weights.T if ".c_" in name else weights
        for name, weights in stored.items()
        if not name.endswith(".attn.bias")
    }


ARCHITECTURES = {
    "llama": (describe_llama, "smollm", llama_tensors),
    "gpt2": (describe_gpt2, "gpt-2", gpt2_tensors),
}


def convert(source: Path, target: Path) -> None:
    shape = json.loads((source / "config.json").read_text(encoding="utf-8"))
    describe, splitter, tensors = ARCHITECTURES[shape["model_type"]]
    writer = gguf.GGUFWriter(target, shape["model_type"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    describe(writer, shape)
    add_tokenizer(writer, source, splitter)

    q8 = gguf.GGMLQuantizationType.Q8_0
    stored = load_file(source / "model.safetensors")
    floats = {name: weights.astype(np.float32) for name, weights in stored.items()}
    for name, weights in tensors(floats, shape).items():
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
