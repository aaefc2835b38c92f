"""Choosing the next token of every sequence at once, on the device, with one copy back to the host.

Log probabilities are the model's own: before penalties, temperature and truncation.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from cachewall_backend.engine.adjustments import LogitAdjuster
from cachewall_backend.engine.drawing import best_tokens, choose_tokens
from cachewall_backend.engine.request import Logprob, Sample
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.memory.staging import Downloader, Uploader
from cachewall_backend.runners.base import StepResult

_UPLOAD_BYTES = 2 * 2**20


class SampledBatch(NamedTuple):
    """A step's samples, and the rows that failed the device's ownership check, whose samples must not be used."""

    samples: list[Sample]
    faulty_rows: list[int]


class UnreadSamples(NamedTuple):
    """A step's samples while they are on their way to the host."""

    sequences: list[Sequence]
    tokens: Tensor | None  # on the device, one for each sequence
    download: Downloader | None  # of the faults, and then a row for each sequence
    fault_count: int

    def read(self) -> SampledBatch:
        """Wait for the step, and return its samples."""
        if self.download is None:
            return SampledBatch([], [])
        values = self.download.read()
        faulty_rows = [row for row in range(self.fault_count) if values[row]]
        table = values[self.fault_count :]
        if len(table) == len(self.sequences):
            return SampledBatch([Sample(int(token)) for token in table], faulty_rows)
        width = len(table) // len(self.sequences)
        samples = []
        for index, sequence in enumerate(self.sequences):
            samples.append(_read_sample(table[index * width : (index + 1) * width], sequence.request.sampling.logprobs))
        return SampledBatch(samples, faulty_rows)


class Sampler:
    """Samples steps without waiting for the device. A step's samples must be read before the next but one starts."""

    def __init__(self, max_sequences: int, device: torch.device) -> None:
        self._uploader = Uploader(_UPLOAD_BYTES, device)
        self._downloaders = deque([Downloader(device), Downloader(device)])
        self._adjuster = LogitAdjuster(max_sequences, self._uploader)

    def start(self, result: StepResult, rows: list[int], sequences: list[Sequence]) -> UnreadSamples:
        """Queue the sampling of a token for each of the sequences, whose logits are in those `rows` of the result."""
        # The faults and the table of samples are joined, so that the host waits for the device only once.
        parts = []
        fault_count = 0
        if result.faults is not None:
            parts.append(result.faults.double())
            fault_count = result.faults.shape[0]
        tokens = None
        if sequences:
            logits = self._select_rows(result.logits, rows).float()
            tokens = self._choose_and_count(logits, sequences)
            parts.append(_sample_table(logits, tokens, sequences))
        if not parts:
            return UnreadSamples([], None, None, 0)
        self._downloaders.rotate()
        download = self._downloaders[0]
        download.start(torch.cat(parts))
        return UnreadSamples(sequences, tokens, download, fault_count)

    def forget(self, sequence: Sequence) -> None:
        """Zero what the device keeps of a sequence that has ended."""
        self._adjuster.all_counts.forget(sequence)
        self._adjuster.generated_counts.forget(sequence)

    def scratch(self) -> list[Tensor]:
        """Return the buffers that keep something of the last steps. They may be zeroed while no step is unread."""
        return [self._uploader.memory, *(downloader.memory for downloader in self._downloaders)]

    def token_counts(self) -> list[Tensor]:
        """Return the tables that the running sequences' penalties need."""
        return [self._adjuster.all_counts.table, self._adjuster.generated_counts.table]

    def _select_rows(self, logits: Tensor, rows: list[int]) -> Tensor:
        """Return those rows, which are in rising order, without a copy if they are all of them."""
        if len(rows) == logits.shape[0]:
            return logits
        return logits.index_select(0, self._uploader.upload_integers(rows))

    def _choose_and_count(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        scores, penalized = self._adjuster.adjust(logits, sequences)
        tokens = choose_tokens(scores, sequences, self._uploader).view(-1)
        for rows in penalized:
            rows.count_tokens(tokens)
        return tokens


def _sample_table(logits: Tensor, tokens: Tensor, sequences: list[Sequence]) -> Tensor:
    """Return a row of doubles for each sequence, end to end. A row starts with its token.

    If any sequence asks for log probabilities, each row goes on with that of its token, then those of the likeliest
    tokens, and then those tokens.
    """
    logprob_settings = [sequence.request.sampling.logprobs for sequence in sequences]
    alternative_counts = [count for count in logprob_settings if count is not None]
    if not alternative_counts:
        return tokens.double()
    logprobs = logits.log_softmax(1)
    likeliest = best_tokens(logits, min(max(alternative_counts), logits.shape[1]))
    columns = [tokens[:, None], logprobs.gather(1, tokens[:, None]), logprobs.gather(1, likeliest), likeliest]
    return torch.cat([column.double() for column in columns], 1).flatten()


def _read_sample(row: list[float], alternative_count: int | None) -> Sample:
    """Turn a row of `_sample_table` into a sample with the number of alternatives that its request asked for."""
    if alternative_count is None:
        return Sample(int(row[0]))
    token, logprob, *likeliest = row
    half = len(likeliest) // 2
    alternatives = [Logprob(int(likeliest[half + rank]), likeliest[rank]) for rank in range(half)]
    return Sample(int(token), logprob, tuple(alternatives[:alternative_count]))
