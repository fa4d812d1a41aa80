name: l4
marketing_name: NVIDIA L4
memory: 22559MiB
capability: "8.9"
multiprocessors: 58
devices_per_node: 8

# Peaks from the data sheet
half_tflops: 121
float32_tflops: 30.3
memory_gbps: 300
link_gbps: 32
network_gbps: 12.5
host_gbps: 32

rates:
  matmul_tflops: {half: 70, half_unaligned: 46, float8: 124, tf32: 32, float32: 9, float64: 0.47}
  attention_tflops:
    flash: {forward: 52, backward: 52}
    cudnn: {forward: 52, backward: 52}
    efficient: {forward: 26, backward: 26}
  memory_gbps: 260
  strided_gelements: 160
  host_gbps: 27.7
  kernel_us: 1.6
  launch_us: 20
link: pcie-4
network: rdma-100

sources:
  memory: >-
    An out-of-memory message in ArcInstitute/evo2 issue 190.
  matmul_tflops: >-
    half and tf32 are from zzc0721/torch-performance-test-data 9d82827. float32 is the median of the linear layers that
    last over 1 ms in sitar-lab/NeuSight 6945927. The rest are not measured: the RTX 4090's shares.
  attention_tflops: >-
    Not measured: the A100's shares of the half rate.
  memory_gbps: >-
    Not measured: the A100's share of the peak.
  strided_gelements: >-
    Not measured: the H100's, scaled by multiprocessors and clock.
  host_gbps: >-
    Not measured: half of PCIe 5's.
  kernel_us: >-
    The shortest product on an L40S in ai-dynamo/aiconfigurator 095f58a5.
  launch_us: >-
    The median interval between the main thread's launches in the A100-SXM4-80GB trace of
    facebookresearch/HolisticTraceAnalysis f4d0062. It depends on the host, and the profiler lengthens it.
