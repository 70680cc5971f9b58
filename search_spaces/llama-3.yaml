# For any Llama 3.1 or 3.3 model. llama-3.1-8b and llama-3.3-70b add the heads that were trained for those two.
# Named in vllm/entrypoints/cli/launch.py of vLLM 0.35.0
- {method: draft_model, model: meta-llama/Llama-3.2-1B-Instruct, num_speculative_tokens: [2, 3, 5, 7]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
