"""How often each sequence has each token, kept on the device so that a penalty's cost does not grow with them."""

import torch
from torch import Tensor

from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.staging import Uploader
from cachewall_backend.states import SequenceState


class TokenCounts:
    """A table with a *slot*, a count for every token, for each running sequence that needs one.

    It is allocated at its first use. A slot that no sequence has is all zeros.
    """

    def __init__(self, max_sequences: int, uploader: Uploader, *, counts_prompt: bool) -> None:
        self.table = torch.zeros(0)
        self._max_sequences = max_sequences
        self._uploader = uploader
        self._counts_prompt = counts_prompt
        self._slots: dict[Sequence, int] = {}
        self._free_slots = list(range(max_sequences))

    def slots_for(self, sequences: list[Sequence], vocab_size: int) -> list[int]:
        """Return each sequence's slot. One that has none gets one, filled from its tokens so far."""
        for sequence in sequences:
            if sequence not in self._slots:
                self._fill_slot(sequence, vocab_size)
        return [self._slots[sequence] for sequence in sequences]

    def add(self, slots: Tensor, tokens: Tensor) -> None:
        """Count one more token in each of the slots."""
        indices = tokens.add(slots, alpha=self.table.shape[1])
        self.table.view(-1).index_add_(0, indices, self.table.new_ones(indices.shape))

    def forget(self, sequence: Sequence) -> None:
        """Zero and free the sequence's slot, if it has one."""
        slot = self._slots.pop(sequence, None)
        if slot is not None:
            with torch.inference_mode():
                self.table[slot].zero_()
            self._free_slots.append(slot)

    def _fill_slot(self, sequence: Sequence, vocab_size: int) -> None:
        if not self.table.numel():
            self.table = torch.zeros(self._max_sequences, vocab_size, device=self._uploader.device)
        for preempted in [holder for holder in self._slots if holder.state is SequenceState.WAITING]:
            self.forget(preempted)
        if sequence.unread_samples or not self._free_slots:
            raise InvariantError("a sequence's tokens cannot be counted")
        slot = self._free_slots.pop()
        self._slots[sequence] = slot
        known_tokens = sequence.tokens if self._counts_prompt else sequence.tokens[len(sequence.prompt.tokens) :]
        if known_tokens:
            tokens = self._uploader.upload_integers(known_tokens)
            self.table[slot].index_add_(0, tokens, self.table.new_ones(tokens.shape))
