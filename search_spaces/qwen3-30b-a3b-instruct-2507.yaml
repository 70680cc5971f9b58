# For Qwen/Qwen3-30B-A3B-Instruct-2507.
# From the README of github.com/vllm-project/speculators
- method: eagle3
  model: RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.eagle3
  num_speculative_tokens: {min: 1, max: 6}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
