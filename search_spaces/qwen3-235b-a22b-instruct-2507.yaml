# For Qwen/Qwen3-235B-A22B-Instruct-2507.
# From the README of github.com/vllm-project/speculators
- method: eagle3
  model: RedHatAI/Qwen3-235B-A22B-Instruct-2507-speculator.eagle3
  num_speculative_tokens: {min: 1, max: 6}
# From tests/v1/e2e/test_spec_decode.py in github.com/vllm-project/vllm
- {method: draft_model, model: Qwen/Qwen3-0.6B, num_speculative_tokens: [2, 3, 5, 7]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
