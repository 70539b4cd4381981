"""transformers' dynamic scaling depends on earlier calls.

Needs transformers. Prints 1.88: the largest difference between two calls at one position.
"""

import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

block = {"rope_type": "dynamic", "factor": 4.0}
rope = LlamaRotaryEmbedding(LlamaConfig(max_position_embeddings=1024, rope_parameters=block))
first, _, again = (rope(torch.zeros(1), torch.tensor([[p]]))[0] for p in (2000, 9000, 2000))
print((first - again).abs().max())
