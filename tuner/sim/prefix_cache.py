"""Which leading blocks of a prompt the server has already computed."""

from collections import OrderedDict

BLOCK_SIZE = 16


class PrefixCache:
    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // BLOCK_SIZE
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def admit(self, token_ids: list[int], namespace: str) -> int:
        """Store the prompt's whole blocks and return how many tokens were there already."""
        keys = []
        key = hash(namespace)
        # The last token is always computed, since its logits give the first token of the answer.
        for end in range(BLOCK_SIZE, len(token_ids), BLOCK_SIZE):
            key = hash((key, *token_ids[end - BLOCK_SIZE : end]))
            keys.append(key)
        hits = next((index for index, key in enumerate(keys) if key not in self._blocks), len(keys))
        # Tails go first, because a block is useless without those before it.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits * BLOCK_SIZE
