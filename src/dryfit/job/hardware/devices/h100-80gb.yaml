name: h100-80gb
marketing_name: NVIDIA H100 80GB HBM3
memory: 81089MiB
capability: "9.0"
multiprocessors: 132
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 989
float32_tflops: 67
memory_gbps: 3350
link_gbps: 450
network_gbps: 50
host_gbps: 64

rates:
  matmul_tflops: {half: 705, half_unaligned: 97, float8: 1245, tf32: 372, float32: 52, float64: 52}
  attention_tflops:
    flash: {forward: 322, backward: 275}
    cudnn: {forward: 646, backward: 462}
    efficient: {forward: 161, backward: 138}
  memory_gbps: 3080
  strided_gelements: 355
  host_gbps: 55.4
  kernel_us: 2.5
  launch_us: 20
link: nvlink-h100
network: rdma-400

sources:
  memory: >-
    Published get_device_properties output of the SXM card, with torch 2.7 and CUDA 12.8.
  matmul_tflops: >-
    half is the median of the bf16 products on the card that last over 3 ms, long enough to meet the power limit, in
    ai-dynamo/aiconfigurator 095f58a5. float8 is half times the ratio of the best rates in stas00/ml-engineering
    744d01e1. tf32 and float32 are from zzc0721/torch-performance-test-data 9d82827, issue 79. float64 is taken to equal
    float32, as on the data sheet. half_unaligned is the median of the large products in
    meta-pytorch/float8_experimental pull request 145.
  attention_tflops: >-
    flash and cudnn are from NVIDIA/cudnn-frontend de355c7, benchmark/benchmark_results.csv. efficient is not measured:
    the A100's share of flash.
  memory_gbps: >-
    Not measured: the 92% of the peak that pytorch/ao's roofline notes give for the HBM2e card.
  strided_gelements: >-
    The median of the strided copies, sums and products in this card's profiles in AMD-AGI/TraceLens 171dd747.
  host_gbps: >-
    nvbandwidth on PCIe 5 in stas00/ml-engineering 744d01e1.
  kernel_us: >-
    The shortest product in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
