"""Follows the training loop: the running module, the phase and the step. It ends the run after enough steps."""

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizer_module
from torch.utils.weak import WeakIdKeyDictionary

from dryfit.device import roles
from dryfit.device.backend import raise_error_set_aside
from dryfit.device.callsite import assume, pop_anchor, push_anchor
from dryfit.device.state import sim
from dryfit.device.storage import settle
from dryfit.device.timeline import follow_backward, note_scope
from dryfit.device.work import tally
from dryfit.patching import Patches

# A loop that never steps an optimizer would otherwise run for as long as the training does.
MAX_BACKWARD_PASSES = 1024
_WRAPPER_NAMES = re.compile(r"\.?\b(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\b")


class Loop:
    def __init__(self) -> None:
        self.watched = WeakIdKeyDictionary()
        self.steps_of: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.module_depth = self.optimizer_depth = self.backward_passes = 0
        self.lasting: dict[str, int] = {}
        self.step_limit = 0

    def enter(self, phase: str) -> None:
        if phase != sim.phase:
            settle()
            sim.phase = phase
            sim.recorder.mark(sim.step, phase)
            if phase != "other":
                sim.peers.progress(f"step {sim.step + 1}: {phase}")

    def stop_if_done(self) -> None:
        # Not at the last step itself: other optimizers, or an evaluation, may still belong to it.
        if self.step_limit and sim.step >= self.step_limit:
            sim.stop()

    def name_tree(self, root: torch.nn.Module) -> None:
        prefix = sim.module if self.module_depth else ""
        for path, module in root.named_modules():
            roles.remember(module)
            path = _WRAPPER_NAMES.sub("", path).lstrip(".")
            roles.names[module] = ".".join(filter(None, (prefix, path or type(root).__name__)))
        if not self.module_depth and not sim.step:
            self.lasting = roles.mark_lasting()

    def watch_gradients(self, module: torch.nn.Module) -> None:
        """A sharding wrapper frees full-size gradients during the backward pass, so they are marked as they arrive."""
        for parameter in module._parameters.values():
            if (
                parameter is not None
                and parameter.requires_grad
                and parameter.is_leaf
                and parameter not in self.watched
                and not torch.nn.parameter.is_lazy(parameter)
            ):
                self.watched[parameter] = True
                parameter.register_post_accumulate_grad_hook(roles.mark_gradient)

    def call_module(self, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if sim.in_backward:
            follow_backward()
        if module not in roles.names:
            self.name_tree(module)
        if not self.module_depth and not sim.in_backward:
            if torch.is_grad_enabled() and not self.optimizer_depth:
                self.stop_if_done()
            self.enter("forward")
        outer, sim.module = sim.module, roles.names[module]
        self.module_depth += 1
        sim.module_calls += 1
        note_scope()
        push_anchor()
        try:
            if module._parameters:
                self.watch_gradients(module)
            return call(module, *args, **kwargs)
        finally:
            pop_anchor()
            self.module_depth -= 1
            sim.module = outer
            note_scope()

    def backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = sim.module, sim.stream, sim.in_backward
        # An optimizer may run the forward and backward passes itself, through a closure.
        phase = sim.phase if sim.in_backward or self.module_depth else "optimizer" if self.optimizer_depth else "other"
        if not sim.in_backward:
            self.stop_if_done()
            self.backward_passes += 1
            if self.step_limit and self.backward_passes > MAX_BACKWARD_PASSES:
                assume(f"the run was stopped after {MAX_BACKWARD_PASSES} backward passes without an optimizer step")
                sim.stop()
        self.enter("backward")
        sim.in_backward = True
        push_anchor()
        try:
            # The device has no thread of its own, and the stack should lead to the user's line.
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        except BaseException:
            raise_error_set_aside()
            raise
        finally:
            pop_anchor()
            sim.module, sim.stream, sim.in_backward = outer
            note_scope()
            self.enter(phase)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        roles.optimizers.add(optimizer)
        if not self.optimizer_depth:
            if self.step_limit and self.steps_of.get(optimizer, 0) >= self.step_limit:
                sim.stop()
            if not sim.in_backward:
                roles.mark_gradients()
                self.enter("optimizer")
        self.optimizer_depth += 1

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.optimizer_depth -= 1
        if self.optimizer_depth:
            return
        self.backward_passes = 0
        self.steps_of[optimizer] = self.steps_of.get(optimizer, 0) + 1
        if self.steps_of[optimizer] > sim.step:
            sim.step += 1
            tally.next_step()
        if not sim.in_backward:
            if sim.step == 1:
                roles.find_modules()
            self.lasting = roles.mark_lasting()
            self.enter("other")

    def summary(self) -> dict[str, int]:
        roles.find_modules()
        roles.mark_gradients()
        at_end = roles.mark_lasting()
        # The script's model may be gone by now, and an optimizer that steps inside backward was never counted.
        lasting = {name: self.lasting.get(name) or nbytes for name, nbytes in at_end.items()}
        return {**lasting, "steps": sim.step}


loop = Loop()


def install(patches: Patches) -> None:
    call = torch.nn.Module._call_impl

    def _call_impl(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return loop.call_module(call, module, args, kwargs)

    patches.set(torch.nn.Module, "_call_impl", _call_impl)
    patches.wrap(torch.nn.Module, "_apply", roles.mark_moved)
    patches.wrap(torch.autograd.graph, "_engine_run_backward", loop.backward)
    optimizer_module.register_optimizer_step_pre_hook(loop.before_step)
    optimizer_module.register_optimizer_step_post_hook(loop.after_step)
