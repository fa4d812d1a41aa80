"""Which module and stream made each autograd node, so that its backward pass is booked to the same ones."""

from bisect import bisect_right

import torch

from dryfit.device.state import sim

_next_node_number = torch._C._autograd._get_sequence_nr
_running_node = torch._C._current_autograd_node
_ACCUMULATE_GRAD = 2**64 - 1  # The number that autograd gives to the nodes that store a leaf's gradient.

_starts = [0]
_scopes = [("", 0)]
_followed = -1


def note_scope() -> None:
    """Call after ``sim.module`` or ``sim.stream`` has changed."""
    number = _next_node_number()
    if _starts[-1] == number:
        _scopes[-1] = (sim.module, sim.stream)
    else:
        _starts.append(number)
        _scopes.append((sim.module, sim.stream))


def follow_backward() -> None:
    """Switch to the module and stream of the node that is running, as the engine does for CUDA streams."""
    global _followed
    node = _running_node()
    number = _ACCUMULATE_GRAD if node is None else node._sequence_nr()
    if number != _followed and number != _ACCUMULATE_GRAD:
        _followed = number
        sim.module, sim.stream = _scopes[bisect_right(_starts, number) - 1]
