# Llama 3 70B on four nodes of H100s, as one might first write it. It does not fit.
#   dryfit run examples/llama3_70b.yaml
#   dryfit plan examples/llama3_70b.yaml
model:
  config_path: models/llama3_70b.json
training:
  global_batch_size: 32
  seq_len: 8192
dry_run:
  gpu: h100-80gb
  virtual_world_size: 32
