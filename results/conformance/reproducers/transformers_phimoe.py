"""PhiMoE's rotary module never uses long_factor.

Needs transformers. Prints 0.1547, which is cos 5000. The long factor of 2 would give cos 2500, or 0.7598.
"""

import torch
from transformers.models.phimoe.modeling_phimoe import PhimoeConfig, PhimoeRotaryEmbedding

block = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 64,
    "long_factor": [2.0] * 64,
    "short_mscale": 1.0,
    "long_mscale": 1.0,
    "original_max_position_embeddings": 4096,
}
cos, _ = PhimoeRotaryEmbedding(PhimoeConfig(rope_parameters=block))(torch.zeros(1), torch.tensor([[5000]]))
print(cos[0, 0, 0])
