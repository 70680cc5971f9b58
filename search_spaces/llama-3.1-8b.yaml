# For meta-llama/Llama-3.1-8B-Instruct.
# From the README of github.com/vllm-project/speculators
- {method: eagle3, model: RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3, num_speculative_tokens: {min: 1, max: 6}}
# From tests/v1/e2e/test_spec_decode.py in github.com/vllm-project/vllm
- {method: eagle3, model: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B, num_speculative_tokens: {min: 1, max: 6}}
# From the README of github.com/z-lab/dflash
- {method: dflash, model: z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat, num_speculative_tokens: [3, 6, 9]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
