"""A fixed sample of the sweep over transformers' families: one of each kind of layout."""

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from .family_sweep import LIBRARY_FAULTS, check

SAMPLE = [
    *("llama", "gemma2", "phi", "gpt_neox", "gptj", "falcon", "cohere", "glm4", "helium", "stablelm", "dbrx"),
    *(
        "qwen3",
        "olmo2",
        "hunyuan_v1_dense",
        "nanochat",
        "dory",
        "zaya",
        "openai_privacy_filter",
    ),  # norms, scales
    *("deepseek_v2", "deepseek_v3", "minicpm3"),  # latent attention
    *("gemma3_text", "gemma3n_text", "gemma4_text", "modernbert", "t5_gemma_module"),  # kinds of layers
    *(
        "llama4_text",
        "smollm3",
        "cohere2",
        "exaone4",
        "ergo",
        "beam",
        "muse_glimmer_text",
    ),  # some do not rotate
    *("qwen2_vl_text", "qwen3_5_text", "glm4v_moe_text", "cosmos3_edge_text"),  # axes
    *("gpt_oss", "apertus", "ministral3", "jetmoe", "diffllama", "lfm2", "esm", "dia_encoder"),
    *LIBRARY_FAULTS,
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("model_type", [name for name in SAMPLE if name in CONFIG_MAPPING_NAMES])
def test_a_family_rotates_as_we_read_its_config(model_type):
    verdict, details = check(model_type)
    assert verdict in ("right", "library's fault"), details
