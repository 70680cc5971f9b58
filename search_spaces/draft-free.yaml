# For any model: these methods need no weights.
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
# Before vLLM 0.34 this needs the package arctic-inference beside vLLM.
- {method: suffix, num_speculative_tokens: [4, 8]}
