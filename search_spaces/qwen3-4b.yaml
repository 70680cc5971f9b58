# For Qwen/Qwen3-4B. Its makers list the DFlash drafter for the non-thinking mode.
# From the README of github.com/z-lab/dflash
- {method: dflash, model: z-lab/Qwen3-4B-DFlash-b16, num_speculative_tokens: [3, 7, 15]}
- {method: ngram, num_speculative_tokens: [3, 5, 8], prompt_lookup_min: [2, 3], prompt_lookup_max: 5}
