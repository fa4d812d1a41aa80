name: h100-94gb
marketing_name: NVIDIA H100
memory: 95GiB
capability: "9.0"
multiprocessors: 132
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 989
float32_tflops: 67
memory_gbps: 2400
link_gbps: 450
network_gbps: 50
host_gbps: 64

rates:
  matmul_tflops: {half: 560, half_unaligned: 97, float8: 990, tf32: 295, float32: 41, float64: 41}
  attention_tflops:
    flash: {forward: 267, backward: 231}
    cudnn: {forward: 536, backward: 388}
    efficient: {forward: 134, backward: 116}
  memory_gbps: 2200
  strided_gelements: 355
  host_gbps: 55.4
  kernel_us: 2.5
  launch_us: 20
link: nvlink-h100
network: rdma-400

sources:
  memory: >-
    The HBM2e SXM card, limited to 500 W, in the logs of pytorch/torchtitan 5940ddeb. An H100 NVL is another card.
  matmul_tflops: >-
    half is the median of four Llama 70B products in meta-pytorch/float8_experimental pull request 38, and
    half_unaligned is from its pull request 145; that they ran on this card is inferred from their owner. The rest are
    not measured: the 700 W card's, scaled as half is.
  attention_tflops: >-
    The 700 W card's, times 0.83 forward and 0.84 backward: the ratios of unmasked flash attention over 4,096 tokens in
    pytorch/pytorch pull request 128888, whose card is inferred in the same way.
  memory_gbps: >-
    Pointwise kernels on this card, in pytorch/ao's roofline_utils.py.
  strided_gelements: >-
    Not measured: that of h100-80gb, which has the same multiprocessors and clock.
  host_gbps: >-
    nvbandwidth on PCIe 5 in stas00/ml-engineering 744d01e1.
  kernel_us: >-
    The shortest product in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
