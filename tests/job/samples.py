"""Model configs for the job and planner tests."""

import json

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
TINY = LLAMA_8B | {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Its 128 experts, 8 per token, are the architecture's defaults.
MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 4}


def write_config(folder, config, name="config.json"):
    path = folder / name
    path.write_text(json.dumps(config))
    return str(path)
