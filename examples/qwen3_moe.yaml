# Qwen3-30B-A3B with expert parallelism inside each of two nodes.
#   dryfit run examples/qwen3_moe.yaml
#   dryfit run examples/qwen3_moe.yaml --routing hotspot
model:
  config_path: models/qwen3_30b_a3b.json
  loss_chunks: 4
training:
  seq_len: 8192
accelerator:
  ep_size: 8
activation_checkpoint:
  mode: full
moe_routing:
  mode: balanced
dry_run:
  gpu: h100-80gb
  virtual_world_size: 16
