"""Installs llama.cpp, downloads the model, and rewrites it in llama.cpp's format. The tests download nothing."""

import json
import subprocess
import tempfile
from pathlib import Path

from tests.rig.fetch_agents import CACHE

SOURCE = "HuggingFaceTB/SmolLM2-360M-Instruct"
PREFIX = CACHE / "llama.cpp"
SERVER = PREFIX / "bin/llama-server"
MODEL = CACHE / "smollm2-360m-instruct.gguf"


def main():
    if not SERVER.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", PREFIX, "--channel", "conda-forge"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    if not MODEL.exists():
        from huggingface_hub import snapshot_download

        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
            snapshot_download(SOURCE, local_dir=scratch, allow_patterns=files)
            convert(Path(scratch), Path(scratch, "model.gguf"))
            Path(scratch, "model.gguf").rename(MODEL)


def convert(folder, target):
    """llama.cpp's own converter needs PyTorch, which is larger than the model."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in _tensors(folder / "model.safetensors"):
        if heads := rotated.get(name.split(".")[-2]):
            # The rotary embedding pairs a head's two halves there, and neighbouring rows here.
            weights = weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, folder, config):
    from gguf import TokenType

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens, special = sorted(ids, key=ids.get), {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _tensors(path):
    """A safetensors file is a JSON index after its length, then the data. NumPy lacks bfloat16: half a float32."""
    import numpy

    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = numpy.memmap(path, "<u2", "r", offset=file.tell())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        assert entry["dtype"] == "BF16", entry
        start, end = entry["data_offsets"]
        yield name, (data[start // 2 : end // 2].astype("<u4") << 16).view("<f4").reshape(entry["shape"])


if __name__ == "__main__":
    main()
