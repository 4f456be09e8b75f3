"""The ids that a request's `allowed_token_ids` and `bad_words` leave open."""

from array import array

import numpy as np

from ullage.messages.engine import UNCONSTRAINED, SequenceRequest


class TokenFilter:
    """Built once for all of a request's samples. A mask then costs one comparison for each bad word."""

    def __init__(self, request: SequenceRequest, vocab_size: int) -> None:
        self._allows_all = not (request.bad_sequences or request.sampling.allowed_token_ids)
        allowed = np.zeros(-(-vocab_size // 32) * 32, dtype=bool)
        allowed[list(request.sampling.allowed_token_ids or ()) or slice(vocab_size)] = True
        self._allowed = np.packbits(allowed, bitorder="little")
        # A tokenizer can spell a word with ids that the model lacks, and so could never write.
        words = [word for word in request.bad_sequences if word[-1] < vocab_size]
        self._banned_after = [(array("i", word[:-1]).tobytes(), word[-1]) for word in words]
        self._longest_word = max(map(len, words), default=1)

    def mask(self, output: "array[int]", grammar_bits: bytes | None) -> bytes:
        """One bit for each id that may follow `output`, and that a grammar allows too if there is one."""
        if grammar_bits == UNCONSTRAINED and self._allows_all:
            return UNCONSTRAINED
        allowed = self._allowed
        if grammar_bits:
            allowed = allowed & np.frombuffer(grammar_bits, np.uint8, len(allowed))
        mask, ending = bytearray(allowed.data), output[-self._longest_word :].tobytes()
        for lead, last in self._banned_after:
            if ending.endswith(lead):
                mask[last // 8] &= ~(1 << last % 8)
        return bytes(mask)

    def empty_mask(self) -> bytes:
        return bytes(len(self._allowed))
