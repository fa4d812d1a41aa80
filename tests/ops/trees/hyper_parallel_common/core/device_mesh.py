import math
from types import SimpleNamespace

import torch.distributed as dist


def init_device_mesh(device_type, mesh_shape, *, mesh_dim_names):
    ranks = tuple(range(math.prod(mesh_shape)))
    return SimpleNamespace(shape=mesh_shape, names=mesh_dim_names, ranks=ranks, rank=dist.get_rank())
