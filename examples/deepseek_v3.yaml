# DeepSeek-V3 on 2,048 H100s: FSDP2, 64-way expert parallelism and Muon.
#   dryfit run examples/deepseek_v3.yaml
model:
  config_path: models/deepseek_v3.json
training:
  seq_len: 4096
accelerator:
  ep_size: 64
activation_checkpoint:
  mode: full
optimizer:
  name: muon
dry_run:
  gpu: h100-80gb
  virtual_world_size: 2048
