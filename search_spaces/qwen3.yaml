# For any Qwen3 model of 8B or more. The spaces named for one size add the heads that were trained for it.
# From tests/v1/e2e/test_spec_decode.py in github.com/vllm-project/vllm
- {method: draft_model, model: Qwen/Qwen3-0.6B, num_speculative_tokens: [2, 3, 5, 7]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
