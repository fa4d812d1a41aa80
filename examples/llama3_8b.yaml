# Llama 3 8B on one node of H100s with FSDP2.
#   dryfit run examples/llama3_8b.yaml
model:
  config_path: models/llama3_8b.json
training:
  micro_batch_size: 1
  seq_len: 8192
activation_checkpoint:
  mode: selective
dry_run:
  gpu: h100-80gb
  virtual_world_size: 8
