"""Write small random EAGLE, EAGLE-3 and Medusa heads for a Llama target. vLLM's Python runs this, for its torch.

Usage: random_heads.py TARGET_CONFIG_JSON FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

MEDUSA_HEADS = 3
DRAFT_VOCABULARY = 1024
INTERMEDIATE = 64


def decoder_layer(prefix, target, inputs):
    hidden = target["hidden_size"]
    key_values = hidden // target["num_attention_heads"] * target["num_key_value_heads"]
    shapes = {
        "self_attn.q_proj": (hidden, inputs),
        "self_attn.k_proj": (key_values, inputs),
        "self_attn.v_proj": (key_values, inputs),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (INTERMEDIATE, hidden),
        "mlp.up_proj": (INTERMEDIATE, hidden),
        "mlp.down_proj": (hidden, INTERMEDIATE),
        "post_attention_layernorm": (hidden,),
    }
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def write(folder, config, shapes, **tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {f"{name}.weight": torch.randn(shape) * 0.02 for name, shape in shapes.items()}
    save_file(weights | tensors, folder / "model.safetensors")


def main(target, folder):
    torch.manual_seed(0)
    hidden, vocabulary = target["hidden_size"], target["vocab_size"]
    one_layer = target | {"num_hidden_layers": 1, "intermediate_size": INTERMEDIATE, "tie_word_embeddings": False}

    write(folder / "eagle", one_layer, {"fc": (hidden, 2 * hidden)} | decoder_layer("layers.0", target, hidden))

    shapes = {"fc": (hidden, 3 * hidden), "lm_head": (DRAFT_VOCABULARY, hidden)}
    shapes |= dict.fromkeys(("norm", "midlayer.input_layernorm", "midlayer.hidden_norm"), (hidden,))
    write(
        folder / "eagle3",
        one_layer | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFT_VOCABULARY},
        shapes | decoder_layer("midlayer", target, 2 * hidden),
        d2t=torch.zeros(DRAFT_VOCABULARY, dtype=torch.long),
    )

    medusa = {"architectures": ["MedusaModel"], "model_type": "medusa", "original_lm_head": True}
    medusa |= {"hidden_size": hidden, "vocab_size": vocabulary, "num_heads": MEDUSA_HEADS, "num_hidden_layers": 1}
    shapes = {f"blocks.{head}.layers.0": (hidden, hidden) for head in range(MEDUSA_HEADS)}
    write(folder / "medusa", medusa, shapes | {"lm_heads.0": (vocabulary, hidden)})


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
