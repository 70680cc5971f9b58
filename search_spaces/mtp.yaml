# For a model with multi-token prediction layers of its own: DeepSeek V3, GLM-4 MoE, Qwen3-Next, Qwen3.5, MiMo and
# the other families in vllm/config/speculative.py of vLLM 0.35.0.
- {method: mtp, num_speculative_tokens: {min: 1, max: 4}}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
