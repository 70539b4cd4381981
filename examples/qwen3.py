"""A small Qwen3 generates with its norm and rotation in one launch: python examples/qwen3.py"""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import rope_backends

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
config = Qwen3Config(vocab_size=256, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
model, prompt = Qwen3ForCausalLM(config), torch.randint(256, (2, 10))
before = model.generate(prompt, max_new_tokens=6)

rope_backends.patch(model)

print(rope_backends.patched_layers(model))
assert torch.equal(model.generate(prompt, max_new_tokens=6), before)
