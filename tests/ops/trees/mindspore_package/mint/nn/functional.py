from mindspore.ops.auto_generate import dense as linear
from mindspore.ops.auto_generate import silu
