# For Qwen/Qwen3-8B. Its makers list the DFlash drafter for the non-thinking mode.
# From the README of github.com/vllm-project/speculators
- {method: eagle3, model: RedHatAI/Qwen3-8B-speculator.eagle3, num_speculative_tokens: {min: 1, max: 6}}
# From the README of github.com/z-lab/dflash
- {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16, num_speculative_tokens: [3, 7, 15]}
# Named in vllm/v1/worker/gpu/spec_decode/dspark/config.py of vLLM 0.35.0
- {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7, num_speculative_tokens: 7}
# From tests/v1/e2e/test_spec_decode.py in github.com/vllm-project/vllm
- {method: draft_model, model: Qwen/Qwen3-0.6B, num_speculative_tokens: [2, 3, 5, 7]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
