"""A whole training step of Llama, fully sharded by distfuse or by FSDP2. distributed.py times it.

Both compute with bfloat16 parameters, and keep float32 parameters, gradient sums and AdamW states.
Each rank loads its own rows, and both engines give it the mean loss over all ranks' tokens.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import distfuse as df


@dataclass(frozen=True)
class Config:
    rows: int  # on each rank
    length: int
    layers: int
    heads: int
    head_width: int
    mlp_width: int
    vocabulary: int
    tied: bool = False


class Training:
    """Calling it takes one step, and returns the loss and the gradients' norm."""

    def __init__(self, c: Config, communicator: df.Communicator) -> None:
        config = transformers.LlamaConfig(
            vocab_size=c.vocabulary,
            hidden_size=c.heads * c.head_width,
            intermediate_size=c.mlp_width,
            num_hidden_layers=c.layers,
            num_attention_heads=c.heads,
            num_key_value_heads=c.heads // 4 if c.heads % 4 == 0 else c.heads,
            tie_word_embeddings=c.tied,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device(communicator.device):
            self.model: Any = transformers.LlamaForCausalLM(config)
            tokens = torch.randint(c.vocabulary, (communicator.size(), c.rows, c.length))
        self.tokens = tokens[communicator.rank()].clone()
        self.mesh = df.DeviceMesh(range(communicator.size()), ["dp"])
        self.shard()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def shard(self) -> None:
        raise NotImplementedError

    def backward(self) -> torch.Tensor:
        """Runs both passes, and returns the loss."""
        raise NotImplementedError

    def __call__(self) -> tuple[torch.Tensor, torch.Tensor]:
        loss = self.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss, norm

    def state_bytes(self) -> int:
        """Returns what this rank holds of the parameters and of AdamW's two moments."""
        return 3 * sum(x.to_local().nbytes for x in self.model.parameters())


class Ours(Training):
    def shard(self) -> None:
        self.rows = self.mesh.sharding("dp", None)
        inputs = {"input_ids": self.rows, "labels": self.rows}
        df.parallelize(self.model, inputs=inputs, fully_shard="dp", param_dtype=torch.bfloat16)

    def backward(self) -> torch.Tensor:
        tokens = df.from_local(self.tokens, self.rows)
        loss: torch.Tensor = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()


class Fsdp2(Training):
    """One group for each layer, and the root, which stays gathered between the passes."""

    def shard(self) -> None:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        # A mesh of its own, since distfuse takes over the operators of DTensors on ours.
        mesh = df.DeviceMesh(self.mesh.ranks, ["fsdp"]).to_torch()
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)

    def backward(self) -> torch.Tensor:
        count = (self.tokens[:, 1:] != -100).sum()
        dist.all_reduce(count)
        share = self.model(input_ids=self.tokens, labels=self.tokens, num_items_in_batch=count).loss
        (share * self.mesh.size).backward()  # FSDP2 takes the mean of the ranks' gradients.
        dist.all_reduce(loss := share.detach())
        return loss  # type: ignore[no-any-return]


class CompiledFsdp2(Fsdp2):
    """Each layer is one graph, with FSDP2's hooks around it. So are the last norm and the loss."""

    def shard(self) -> None:
        inner = self.model.model
        for module in (*inner.layers, inner.norm, inner.rotary_emb):
            module.forward = torch.compile(module.forward, fullgraph=True, dynamic=False)
        self.model.loss_function = torch.compile(self.model.loss_function, dynamic=False)
        super().shard()
