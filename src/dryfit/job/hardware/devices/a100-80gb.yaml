name: a100-80gb
marketing_name: NVIDIA A100-SXM4-80GB
memory: 81039MiB
capability: "8.0"
multiprocessors: 108
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 312
float32_tflops: 19.5
memory_gbps: 2039
link_gbps: 300
network_gbps: 25
host_gbps: 32

rates:
  matmul_tflops: {half: 246, half_unaligned: 73, tf32: 116, float32: 19, float64: 19}
  attention_tflops:
    flash: {forward: 182, backward: 182}
    cudnn: {forward: 149, backward: 149}
    efficient: {forward: 91, backward: 91}
  memory_gbps: 1747
  strided_gelements: 207
  host_gbps: 27.7
  kernel_us: 2.5
  launch_us: 20
link: nvlink-a100
network: rdma-200

sources:
  memory: >-
    An out-of-memory message in lianqi1008/Control-GIC issue 6.
  matmul_tflops: >-
    half is the median of the bf16 products on the card that last over 3 ms, long enough to meet the power limit, in
    ai-dynamo/aiconfigurator 095f58a5. float32 is from zzc0721/torch-performance-test-data 9d82827, and tf32 from
    mli/transformers-benchmarks 3370b2b3. float64 is taken to equal float32, as on the data sheet. half_unaligned is the
    median of 192 large products with an odd N or K in jahatef/TransformerSizing 81d67396, results/vocab*.out.
  attention_tflops: >-
    flash and efficient (xformers) are the forward-plus-backward rates in Dao-AILab/flash-attention's README, which
    agree with the 175 forward in ai-dynamo/aiconfigurator 095f58a5. cudnn is 0.82 of flash (huggingface/transformers
    pull request 48163).
  memory_gbps: >-
    Multiplications of 370 MB tensors in this card's trace in facebookresearch/HolisticTraceAnalysis f4d0062.
  strided_gelements: >-
    The H100's, scaled by multiprocessors and clock. The rotary embedding and the group norm that
    linkedin/Liger-Kernel timed on A100s agree with it.
  host_gbps: >-
    Not measured: half of PCIe 5's.
  kernel_us: >-
    The shortest product in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
