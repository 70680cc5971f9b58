# For meta-llama/Llama-3.3-70B-Instruct.
# From the README of github.com/vllm-project/speculators
- {method: eagle3, model: RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3, num_speculative_tokens: {min: 1, max: 6}}
# Named in vllm/entrypoints/cli/launch.py of vLLM 0.35.0
- {method: draft_model, model: meta-llama/Llama-3.2-1B-Instruct, num_speculative_tokens: [2, 3, 5, 7]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
