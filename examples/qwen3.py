"""A small Qwen3 decodes from a paged cache that our fused kernel fills: python examples/qwen3.py [cuda]"""

import copy
import importlib
import os
import sys
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from transformers import Qwen3Config, Qwen3ForCausalLM

kernel = importlib.import_module(f"rope_backends.{sys.argv[1] if len(sys.argv) > 1 else 'triton'}")
BATCH, PROMPT, LENGTH, PAGE = 2, 10, 16, 4

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_grad_enabled(False)
# Each sequence's pages lie anywhere in the cache.
pages = torch.randperm(BATCH * LENGTH // PAGE).view(BATCH, -1)
slots = (pages[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)


class PagedAttention(torch.nn.Module):
    """One launch norms q and k, rotates them, and stores k and v."""

    def __init__(self, layer: Any, inv_freq: torch.Tensor) -> None:
        super().__init__()
        self.layer, self.frequencies = layer, kernel.pack_frequencies(inv_freq)
        shape = 2, pages.numel(), PAGE, layer.config.num_key_value_heads, layer.head_dim
        self.k_cache, self.v_cache = layer.k_proj.weight.new_zeros(shape)

    def forward(self, hidden_states: torch.Tensor, position_ids: torch.Tensor, **_: Any) -> Any:
        layer, positions = self.layer, position_ids[0]
        q, k, v = (
            project(hidden_states).unflatten(2, (-1, layer.head_dim))
            for project in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        kernel.rotate_fused_(
            q, k, frequencies=self.frequencies, positions=position_ids,
            eps=layer.config.rms_norm_eps, q_weight=layer.q_norm.weight, k_weight=layer.k_norm.weight,
            v=v, k_cache=self.k_cache, v_cache=self.v_cache, slots=slots[:, positions].flatten(),
        )  # fmt: skip
        keys, values = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (self.k_cache, self.v_cache))
        seen = torch.arange(LENGTH) <= positions[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), keys, values, seen, enable_gqa=True
        )
        return layer.o_proj(mixed.transpose(1, 2).flatten(2)), None


config = Qwen3Config(
    vocab_size=256,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    initializer_range=0.1,
)
original, tokens = Qwen3ForCausalLM(config), torch.randint(256, (BATCH, LENGTH))
for name, weight in original.named_parameters():
    if "_norm" in name:
        weight.uniform_(0.5, 1.5)
theirs = original(tokens).logits

for dtype, limit in ((torch.float32, 1e-4), (torch.float16, 1e-2)):
    model = copy.deepcopy(original).to(dtype)
    for block in model.model.layers:
        block.self_attn = PagedAttention(block.self_attn, original.model.rotary_emb.inv_freq)
    steps = torch.arange(LENGTH).split([PROMPT, *[1] * (LENGTH - PROMPT)])
    ours = torch.cat([model(tokens[:, at], position_ids=at[None], use_cache=False).logits for at in steps], 1)
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    print(f"{dtype}: largest difference of the logits ÷ largest logit: {error:.1e}")
    assert error < limit
