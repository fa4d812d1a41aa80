# Llama 3 8B with a fused SwiGLU operator that PyTorch does not know. See custom_operator.py.
#   dryfit run examples/custom_operator.yaml
model:
  _target_: custom_operator.build_model
  config_path: models/llama3_8b.json
training:
  seq_len: 4096
dry_run:
  gpu: h100-80gb
  virtual_world_size: 8
