"""Runs a case as a training script would, and notes all that such a script could see.

The same code drives the model under test and the eager references. Only `prepare` differs.
"""

import collections
import contextlib
import dataclasses
import functools
import random
import types
from collections.abc import Mapping

import numpy as np
import torch
from torch.distributed.tensor import DTensor

import distfuse as df
from tests.fuzz.models.blocks.block import Block, RandomBlock
from tests.fuzz.models.composed import MODELS, Composed
from tests.fuzz.models.edits import EDITS

# Adam's epsilon is large, since it would blow up the rounding of a gradient that is zero in theory.
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05),
    "momentum": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-2),
}


class OutOfDraws(Exception):
    """A reference draws random numbers where the run that it replays noted none."""


def leaves(x, path=""):
    """Yields the tensors and plain Python values in `x`, each with the path to it."""
    if isinstance(x, torch.Tensor | bool | int | float | str | None):
        yield path, x
    elif isinstance(x, np.ndarray):
        yield path, torch.from_numpy(x)
    elif isinstance(x, set):
        yield path, repr(sorted(x))
    elif isinstance(x, Mapping):
        for key, value in x.items():
            yield from leaves(value, f"{path}.{key}")
    elif isinstance(x, list | tuple | collections.deque):
        yield f"{path} (length)", len(x)
        yield from leaves(dict(enumerate(x)), path)
    elif isinstance(x, types.SimpleNamespace) or dataclasses.is_dataclass(x):
        yield from leaves(vars(x), path)
    elif hasattr(x, "get_seq_length"):  # a KV cache
        yield f"{path} (length)", int(x.get_seq_length())


def tensors_in(x):
    return [leaf for _, leaf in leaves(x) if isinstance(leaf, torch.Tensor)]


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def snapshot(x):
    """Copies a tensor through Python numbers, which only one that really has values can give."""
    if not isinstance(x, torch.Tensor):
        return x
    return torch.tensor(gathered(x.detach()).cpu().tolist(), dtype=x.dtype).view(x.shape)


def driver_for(case):
    if case.model in MODELS:
        return Composed(case)
    from tests.fuzz.models.families import Transformer  # transformers takes seconds to import

    return Transformer(case)


class Script:
    """One run. `seen` maps names to what it saw, and `draws` to lists of its random tensors."""

    def __init__(self, case, device, dtype=torch.float32, replays=None):
        self.case, self.device, self.dtype = case, torch.device(device), dtype
        self.seen, self.draws, self.error = {}, collections.defaultdict(list), None
        self.replays = replays and {k: collections.deque(x) for k, x in replays.draws.items()}
        self.is_replay = replays is not None
        self.data = torch.Generator().manual_seed(case.seed)
        self.place = "start"  # prefixes the names in `seen`
        self.changes = 0
        self.arguments = self.result = None  # of the latest call
        self.distribute = lambda arguments: arguments

    def build(self, on_meta=False):
        random.seed(self.case.seed)
        np.random.seed(self.case.seed)
        torch.manual_seed(self.case.seed)
        with torch.device("meta") if on_meta else contextlib.nullcontext():
            self.driver = driver_for(self.case)
        self.model = self.driver.model
        for name, module in self.model.named_modules():
            if isinstance(module, RandomBlock) and self.is_replay:
                module.replay = functools.partial(self.replayed, name)
            for key, x in vars(module).items():
                if isinstance(x, torch.Tensor) and not on_meta:
                    vars(module)[key] = x.to(self.device, self.dtype)
        return self.model if on_meta else self.model.to(self.device, self.dtype)

    def run(self, prepare=None):
        """`prepare` builds the model under test. An exception ends the run, and is kept."""
        try:
            (prepare or Script.build)(self)
            if self.case.on_meta:
                self.drew_parameters("initial", self.model.named_parameters())
            self.optimizer = OPTIMIZERS[self.case.optimizer]([{"params": []}])
            for index, step in enumerate(self.case.steps):
                self.place = f"step {index}"
                self.step(step)
            self.place = "end"
            self.inspect()
        except Exception as error:
            self.error = error
        return self

    def step(self, step):
        if step.changes:
            self.changes += 1
            self.driver.change(self)
        self.model.train()
        getattr(self, step.mode)(step)
        self.observe("gradient", {k: p.grad for k, p in self.model.named_parameters()})
        for edit in step.edits:
            if (p := dict(self.model.named_parameters()).get(edit.parameter)) is not None:
                EDITS[edit.name](
                    self, p, self.model.get_submodule(edit.parameter.rpartition(".")[0])
                )
        known = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        if new := [p for p in self.model.parameters() if id(p) not in known]:
            self.optimizer.add_param_group({"params": new})
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.case.optimizer != "momentum")
        if step.inspects:
            self.inspect()

    # The modes of a step.

    def train(self, step):
        self.backward(self.loss(self.call(step)))

    def eval(self, step):
        self.model.eval()
        self.train(step)

    def no_grad(self, step):
        with torch.no_grad():
            self.loss(self.call(step))

    def validation(self, step):
        self.model.eval()
        self.no_grad(step)

    def inference_mode(self, step):
        self.model.eval()
        with torch.inference_mode():
            self.loss(self.call(step))

    def autocast(self, step):
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.float32):
            result = self.call(step)
        self.backward(self.loss(result))

    def accumulation(self, step):
        self.train(step)
        self.train(step)

    def no_sync(self, step):
        with getattr(self.model, "no_sync", contextlib.nullcontext)():
            self.train(step)
        self.train(step)

    def two_calls(self, step):
        self.backward(self.loss(self.call(step)) + 2 * self.loss(self.call(step)))

    def two_backward_passes(self, step):
        loss = self.loss(self.call(step))
        self.backward(loss, retain_graph=True)
        self.backward(loss * 0.5)

    def no_backward_pass(self, step):
        self.loss(self.call(step))

    def functional_gradients(self, step):
        loss = self.loss(self.call(step))
        trained = [p for p in self.model.parameters() if p.requires_grad][::2]
        if loss.requires_grad and trained:
            self.observe("gradient by grad", torch.autograd.grad(loss, trained, allow_unused=True))

    def weight_penalty(self, step):
        loss = self.loss(self.call(step))
        self.backward(loss + sum(gathered(p).square().mean() for p in self.model.parameters()))

    def submodule(self, step):
        result = self.driver.call_part(self, step)
        self.collect_draws()
        self.observe("result of a part", result)
        self.backward(self.loss(result))

    def generate(self, step):
        self.model.eval()
        prompt = self.driver.arguments(self, step)["input_ids"].clamp(min=3)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        result = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        self.observe("generated", [result.logits, result.sequences])

    # Their parts.

    def call(self, step):
        self.arguments = self.driver.arguments(self, step)
        self.result = self.driver.call(self, self.distribute(self.arguments))
        self.collect_draws()
        self.observe("result", self.result)
        self.observe("requires_grad of result", [x.requires_grad for x in tensors_in(self.result)])
        self.observe("argument", self.arguments)
        return self.result

    def loss(self, result):
        if isinstance(result, Mapping) and "loss" in result:
            loss = result["loss"]
        else:  # asinh keeps a model with large results from diverging.
            loss = sum((x.asinh() * self.floats(*x.shape)).mean() for x in tensors_in(result))
        loss = loss + sum(block.penalty() for block in self.blocks(Block).values())
        self.observe("loss", loss)
        return loss

    def backward(self, loss, **options):
        if loss.requires_grad:
            loss.backward(**options)
        inputs = [x for x in tensors_in(self.arguments) if x.requires_grad and x.is_leaf]
        self.observe("gradient of inputs", [x.grad for x in inputs])

    def blocks(self, kind):
        return {name: x for name, x in self.model.named_modules() if isinstance(x, kind)}

    def inspect(self):
        parameters = dict(self.model.named_parameters())
        self.observe("parameter", parameters)
        self.observe("is trained", {name: p.requires_grad for name, p in parameters.items()})
        self.observe("buffer", dict(self.model.named_buffers()))
        for name, module in self.model.named_modules():
            public = {k: x for k, x in vars(module).items() if k[0] != "_" and k != "config"}
            public.pop("replay", None)
            self.observe(f"attribute {name}", public)
        self.observe("state of", {name: x.elsewhere() for name, x in self.blocks(Block).items()})
        self.observe("next random numbers", repr((random.random(), np.random.rand())))

    def observe(self, what, x):
        for path, leaf in leaves(x, f"{self.place}: {what}"):
            while path in self.seen:
                path += " again"
            self.seen[path] = snapshot(leaf)

    def full_state_dict(self):
        return df.full_state_dict(self.model)

    # Data, which is the same in every run.

    def floats(self, *shape):
        return torch.randn(shape, generator=self.data).to(self.device, self.dtype)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.data).to(self.device)

    def new(self, kind, *args):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(self.integers(1 << 30)))
            return kind(*args).to(self.device, self.dtype)

    # PyTorch's random numbers, which the run under test notes and its references replay.

    def note(self, name, x):
        self.draws[name].append(snapshot(x))

    def replayed(self, name):
        if not self.replays.get(name):
            raise OutOfDraws(f"{self.place}: eager draws more often for {name}")
        return self.replays[name].popleft()

    def collect_draws(self):
        for name, block in self.blocks(RandomBlock).items():
            while block.draws:
                self.note(name, block.draws.pop(0))

    def drew_parameters(self, how, named):
        for name, p in named:
            if self.is_replay:
                p.data.copy_(self.replayed(f"{how} {name}"))
            else:
                self.note(f"{how} {name}", p)
