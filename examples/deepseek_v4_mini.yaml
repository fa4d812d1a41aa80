# A small model in the style of DeepSeek-V4: compressed sparse attention, experts, and an Engram layer whose
# table is sharded over the expert-parallel ranks. All that it needs is in the deepseek_v4_mini folder.
#   dryfit run examples/deepseek_v4_mini.yaml
model:
  _target_: deepseek_v4_mini.model.DeepSeekV4Mini
  layers: 8
  engram_layers: [1]
  engram_rows: 4194304
  loss_chunks: 4
training:
  seq_len: 8192
accelerator:
  ep_size: 8
activation_checkpoint:
  mode: full
optimizer:
  name: muon
dry_run:
  gpu: h100-80gb
  virtual_world_size: 16
