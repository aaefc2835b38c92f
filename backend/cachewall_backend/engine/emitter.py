"""Turning samples into outputs: passing each through its grammar, detokenizing it, and ending its sequence."""

import time
from collections import Counter

from cachewall_backend.engine.inbox import Inbox
from cachewall_backend.engine.live_requests import LiveRequests
from cachewall_backend.engine.request import FinishReason, Output, Sample
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.errors import InvariantError
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.states import SequenceState

# A step waits for the masks that follow the last one's tokens, but only for this share of that step's time.
_MASK_WAIT_SHARE = 0.25
_MIN_MASK_WAIT_S = 0.001
_MAX_MASK_WAIT_S = 0.02


class Emitter:
    """Delivers the samples of sequences whose steps have passed their checks. It belongs to the engine's thread."""

    def __init__(self, tokenizer: Tokenizer, live: LiveRequests, counts: Counter[str]) -> None:
        self._tokenizer = tokenizer
        self._live = live
        self._counts = counts
        self._just_paused: list[Sequence] = []  # those that the last step left waiting for their grammars
        self._mask_deadline = 0.0

    def take_sample(self, sequence: Sequence, sampled: Sample) -> None:
        """Emit a sample, or pause its sequence while its grammar takes it."""
        if sequence.state is not SequenceState.DECODE:
            raise InvariantError(f"a sequence in {sequence.state} reached the sampler")
        constraint = sequence.request.constraint
        if constraint is None:
            self._emit(sequence, sampled)
            return
        sequence.pending_sample = sampled
        sequence.awaits_grammar = True
        self._just_paused.append(sequence)
        constraint.on_sampled(sequence.choice, sampled.token)

    def set_mask_deadline(self, step_seconds: float) -> None:
        """Set how long the next step may wait for masks, from the time that the last one took."""
        wait_s = min(max(step_seconds * _MASK_WAIT_SHARE, _MIN_MASK_WAIT_S), _MAX_MASK_WAIT_S)
        self._mask_deadline = time.monotonic() + wait_s

    def wait_briefly_for_masks(self, inbox: Inbox) -> None:
        """Give quick grammars the time to join the next step. A slow one's sequence sits it out, and holds up none."""
        paused = self._just_paused
        self._just_paused = []
        while any(sequence.awaits_grammar and sequence.state is SequenceState.DECODE for sequence in paused):
            remaining_s = self._mask_deadline - time.monotonic()
            if remaining_s <= 0:
                return
            inbox.wait(remaining_s)
            inbox.run_pending()

    def emit_resumed(self, running: list[Sequence]) -> None:
        """Emit the samples that their grammars have taken. One that was preempted waits until it is computed again."""
        for sequence in list(running):
            sampled = sequence.pending_sample
            if sampled is not None and not sequence.awaits_grammar and sequence.state is SequenceState.DECODE:
                sequence.pending_sample = None
                self._emit(sequence, sampled)

    def _emit(self, sequence: Sequence, sampled: Sample) -> None:
        """Append a sampled token to its sequence, finish the sequence if it is the last, and deliver it."""
        request = sequence.request
        sequence.tokens.append(sampled.token)
        self._counts["generated_tokens"] += 1
        text, finish_reason = self._detokenize(sequence, sampled.token)
        if finish_reason and request.keep_pages:
            sequence.transition_to(SequenceState.SENDING)
        elif finish_reason:
            self._live.retire(sequence, SequenceState.FINISHED)
        request.deliver(Output(sequence.choice, sampled, text, finish_reason))

    def _detokenize(self, sequence: Sequence, token: int) -> tuple[str, FinishReason | None]:
        """Return the text that the sequence's newest token makes final, and why the sequence ends, if it does."""
        sampling = sequence.request.sampling
        is_stop_token = token in sampling.stop_tokens
        is_skipped = sampling.skip_special_tokens and token in self._tokenizer.special_tokens
        is_hidden = is_skipped and token not in sampling.visible_special_tokens
        data = b"" if is_stop_token or is_hidden else self._tokenizer.token_bytes[token]
        stops = is_stop_token or (sequence.request.constraint is not None and sequence.mask is None)
        generated_tokens = sequence.generated_tokens
        is_at_limit = generated_tokens >= sequence.prompt.max_tokens
        text = sequence.text.push(data, last=stops or is_at_limit, may_stop=generated_tokens > sampling.min_tokens)
        if stops or sequence.text.stopped:
            return text, "stop"
        if is_at_limit:
            return text, "length"
        return text, None
