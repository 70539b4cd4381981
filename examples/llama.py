"""Our differentiable Triton or CUDA op in place of a small Llama's RoPE: python examples/llama.py [cuda]"""

import importlib
import os
import sys
from unittest import mock

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

kernel = importlib.import_module(f"rope_backends.{sys.argv[1] if len(sys.argv) > 1 else 'triton'}")


def apply_rope(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> list[torch.Tensor]:
    """transformers has heads before tokens, and tables of [batch, seq, head_dim] with equal halves."""
    pairs = cos.shape[-1] // 2
    results = kernel.rotate(
        q.transpose(1, 2), k.transpose(1, 2), cos[:, :, None, :pairs], sin[:, :, None, :pairs]
    )
    return [result.transpose(1, 2) for result in results]


def logits_and_gradients(model: LlamaForCausalLM, tokens: torch.Tensor) -> list[torch.Tensor]:
    output = model(tokens, labels=tokens)
    return [output.logits.detach(), *torch.autograd.grad(output.loss, list(model.parameters()))]


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=256,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.1,
)
model, tokens = LlamaForCausalLM(config).to(device), torch.randint(256, (2, 48), device=device)
theirs = logits_and_gradients(model, tokens)
with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", side_effect=apply_rope) as replaced:
    ours = logits_and_gradients(model, tokens)

assert replaced.call_count == config.num_hidden_layers
errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, theirs, strict=True)]
print(f"largest difference ÷ largest value: logits {errors[0]:.1e}, gradients {max(errors[1:]):.1e}")
assert max(errors) < 1e-4
