name: h200
marketing_name: NVIDIA H200
memory: 143155MiB
capability: "9.0"
multiprocessors: 132
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 989
float32_tflops: 67
memory_gbps: 4800
link_gbps: 450
network_gbps: 50
host_gbps: 64

rates:
  matmul_tflops: {half: 657, half_unaligned: 97, float8: 1200, tf32: 372, float32: 51, float64: 51}
  attention_tflops:
    flash: {forward: 322, backward: 275}
    cudnn: {forward: 644, backward: 541}
    efficient: {forward: 161, backward: 138}
  memory_gbps: 4180
  strided_gelements: 355
  host_gbps: 55.4
  kernel_us: 2.4
  launch_us: 20
link: nvlink-h100
network: rdma-400

sources:
  memory: >-
    An out-of-memory message in stas00/ml-engineering 744d01e1, debug/pytorch.md.
  matmul_tflops: >-
    half is the median of the bf16 products on the card that last over 3 ms, long enough to meet the power limit, in
    ai-dynamo/aiconfigurator 095f58a5. float8 is half times the ratio of the best rates in stas00/ml-engineering
    744d01e1. The rest are the H100's.
  attention_tflops: >-
    cudnn is from NVIDIA/cudnn-frontend df73764, benchmark/sdpa_benchmark_training. The rest are the H100's.
  memory_gbps: >-
    The fastest RMSNorm in NVIDIA/cudnn-frontend df73764, benchmark/norms.
  strided_gelements: >-
    Not measured: that of h100-80gb, which has the same multiprocessors and clock.
  host_gbps: >-
    nvbandwidth on PCIe 5 in stas00/ml-engineering 744d01e1.
  kernel_us: >-
    The shortest product in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
