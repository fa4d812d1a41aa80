name: b200
marketing_name: NVIDIA B200
memory: 182631MiB
capability: "10.0"
multiprocessors: 148
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 2250
float32_tflops: 80
memory_gbps: 8000
link_gbps: 900
network_gbps: 50
host_gbps: 64

rates:
  matmul_tflops: {half: 1380, half_unaligned: 108, float8: 2710, tf32: 690, float32: 66, float64: 33}
  attention_tflops:
    flash: {forward: 376, backward: 309}
    cudnn: {forward: 1211, backward: 945}
    efficient: {forward: 188, backward: 155}
  memory_gbps: 6420
  strided_gelements: 395
  host_gbps: 55.4
  kernel_us: 1.8
  launch_us: 20
link: nvlink-b200
network: rdma-400

sources:
  memory: >-
    An out-of-memory message in stas00/ml-engineering 744d01e1, debug/pytorch.md.
  matmul_tflops: >-
    half is the median of the bf16 products on the card that last over 3 ms, long enough to meet the power limit, in
    ai-dynamo/aiconfigurator 095f58a5. float8 is half times the ratio of the best rates in stas00/ml-engineering
    744d01e1. float32 is from zzc0721/torch-performance-test-data 9d82827. tf32 and float64 are half of half and of
    float32, as on the data sheet. half_unaligned is the 97 TFLOP/s of the same Turing-era kernel on a 500 W H100
    (meta-pytorch/float8_experimental pull request 145), scaled by multiprocessors and clock.
  attention_tflops: >-
    flash and cudnn are from NVIDIA/cudnn-frontend 87a1bcd, benchmark/sdpa_benchmark_bf16_training. efficient is not
    measured: the A100's share of flash.
  memory_gbps: >-
    The fastest RMSNorm on a GB200 in NVIDIA/cudnn-frontend df73764, benchmark/norms.
  strided_gelements: >-
    Not measured: the H100's, scaled by multiprocessors and clock.
  host_gbps: >-
    nvbandwidth on PCIe 5 in stas00/ml-engineering 744d01e1.
  kernel_us: >-
    The shortest product in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
