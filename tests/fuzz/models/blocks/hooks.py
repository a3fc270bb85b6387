"""Hooks on modules, activations and parameters, and the utilities that are built on them."""

from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.fuzz.models.blocks.block import Block


class HookCollects(Block):
    def build(self, width):
        seen = self.seen = []
        self.linear.register_forward_hook(lambda module, args, y: seen.append(y.detach()))


class HookKeepsFeature(Block):
    """The loss reads a feature that a hook has kept, as in distillation."""

    def build(self, width):
        kept = self.kept = {}
        self.linear.register_forward_hook(lambda module, args, y: kept.update(feature=y))

    def penalty(self):
        return self.kept.pop("feature").square().mean() if self.kept else 0


class HookWithClosure(Block):
    def build(self, width):
        scales = self.scales = [1.0]
        self.linear.register_forward_hook(lambda module, args, y: y * scales[0])

    def change(self, script):
        self.scales.insert(0, self.scales[0] / 2)


class PreHook(Block):
    def build(self, width):
        def hook(module, args, kwargs):
            module.calls += 1
            return (args[0].sin(),), kwargs

        self.linear.calls = 0
        self.linear.register_forward_pre_hook(hook, with_kwargs=True)


class HookAddedLater(Block):
    def change(self, script):
        self.linear.register_forward_hook(lambda module, args, y: y + args[0])


class PreHookAddedLater(Block):
    def change(self, script):
        self.register_forward_pre_hook(lambda module, args: args[0].cos())


class HookRemovedLater(Block):
    def build(self, width):
        self.handle = self.linear.register_forward_hook(lambda module, args, y: -y)

    def change(self, script):
        self.handle.remove()


class BackwardHook(Block):
    def build(self, width):
        def hook(module, to_inputs, from_outputs):
            seen.append(from_outputs[0].square().sum())
            return tuple(None if x is None else x * 0.5 for x in to_inputs)

        seen = self.seen = []
        self.linear.register_full_backward_hook(hook)


class BackwardPreHookAddedLater(Block):
    def change(self, script):
        self.linear.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))


class ActivationHook(Block):
    def forward(self, x):
        y = self.linear(x)
        if y.requires_grad:
            y.register_hook(lambda grad: grad - grad.mean(0))
        return y.tanh()


class ActivationHookCollects(Block):
    def build(self, width):
        self.seen = []

    def forward(self, x):
        y = self.linear(x)
        if y.requires_grad:
            y.register_hook(self.seen.append)
        return y.tanh()


class RetainsGradient(Block):
    def forward(self, x):
        self.feature = self.linear(x)
        if self.feature.requires_grad:
            self.feature.retain_grad()
        return self.feature.tanh()

    def elsewhere(self):
        return self.feature.grad if hasattr(self, "feature") else None


class WeightNorm(Block):
    def build(self, width):
        parametrizations.weight_norm(self.linear)


class ParametrizedLater(Block):
    def change(self, script):
        parametrize.register_parametrization(self.linear, "weight", nn.Tanh())


class Pruned(Block):
    def build(self, width):
        mask = self.linear.weight.new_ones(width, width).tril()
        prune.custom_from_mask(self.linear, "weight", mask)
