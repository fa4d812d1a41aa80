from .gen_ops_prim import *
from .gen_ops_def import *

__all__ = []
