# For openai/gpt-oss-120b.
# From the README of github.com/vllm-project/speculators
- {method: eagle3, model: RedHatAI/gpt-oss-120b-speculator.eagle3, num_speculative_tokens: {min: 1, max: 6}}
# Named in vllm/utils/argparse_utils.py of vLLM 0.35.0
- {method: eagle3, model: nvidia/gpt-oss-120b-Eagle3-v2, num_speculative_tokens: {min: 1, max: 6}}
# From the README of github.com/z-lab/dflash
- {method: dflash, model: z-lab/gpt-oss-120b-DFlash, num_speculative_tokens: [3, 5, 7]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
