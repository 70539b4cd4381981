"""A small Llama trains with our kernel as it does without: python examples/llama.py"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rope_backends

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
config = LlamaConfig(vocab_size=256, hidden_size=512, intermediate_size=512, num_hidden_layers=2)
original, tokens = LlamaForCausalLM(config), torch.randint(256, (2, 48))

model = rope_backends.patch(copy.deepcopy(original))

print(rope_backends.patched_layers(model))
for each in (original, model):
    each(tokens, labels=tokens).loss.backward()
for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad)
