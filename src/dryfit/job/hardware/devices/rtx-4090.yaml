name: rtx-4090
marketing_name: NVIDIA GeForce RTX 4090
memory: 24084MiB
capability: "8.9"
multiprocessors: 128
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 165
float32_tflops: 82.6
memory_gbps: 1008
link_gbps: 32
network_gbps: 12.5
host_gbps: 32

rates:
  matmul_tflops: {half: 165, half_unaligned: 110, float8: 292, tf32: 86, float32: 54, float64: 1.3}
  attention_tflops:
    flash: {forward: 151, backward: 99}
    cudnn: {forward: 151, backward: 99}
    efficient: {forward: 75, backward: 50}
  memory_gbps: 920
  strided_gelements: 438
  host_gbps: 27.7
  kernel_us: 1.6
  launch_us: 20
link: pcie-4
network: rdma-100

sources:
  memory: >-
    An out-of-memory message in pytorch/torchchat issue 1341.
  matmul_tflops: >-
    half, tf32 and float32 are from zzc0721/torch-performance-test-data 9d82827, and half_unaligned from pytorch/pytorch
    issue 181718. float8 is the H100's share of half, and float64 a 64th of the float32 peak.
  attention_tflops: >-
    flash is from apache/tvm's tl_doc/flash_perf.md, at 2,048 tokens. cudnn is taken to equal it, and efficient is the
    A100's share.
  memory_gbps: >-
    Copies on this card in xytpai/nvbench's README.
  strided_gelements: >-
    Not measured: the H100's, scaled by multiprocessors and clock.
  host_gbps: >-
    Not measured: half of PCIe 5's.
  kernel_us: >-
    The shortest product on an L40S in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
