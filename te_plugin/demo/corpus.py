"""A job's text as the model reads it: bytes or tokens, in plain rows or packed ones."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from omegaconf import DictConfig

from te_plugin.demo import data, settings
from te_plugin.demo.job import Job
from te_plugin.demo.layout import Layout
from te_plugin.demo.loss import Batch, Packed
from te_plugin.demo.tokens import Tokens
from te_plugin.errors import UsageError


def _as_begun(paths: str | Sequence[str] | None, sha256: str) -> data.Text | None:
    """The raw text, if it still has that hash."""
    try:
        text = data.load(paths, at_least=0, raw=True)
    except UsageError:
        return None
    return text if text.sha256 == sha256 else None


class Corpus:
    """Each text file or JSON record is a document. A row is a window anywhere in them all."""

    def __init__(self, job: Job, begun_raw: str | None = None) -> None:
        """`begun_raw` is the hash of the text that a run began on, if it read that raw."""
        self._job, paths = job, job.cfg.data.path
        text = _as_begun(paths, begun_raw) if begun_raw else None
        self.is_raw: bool = text is not None or job.cfg.data.raw
        if text is None:
            text = data.load(paths, 0, job.cfg.data.text_field, self.is_raw)
        self._bytes, self._sha256 = len(text), text.sha256
        self._split_sha256 = hashlib.sha256(text.starts).hexdigest()
        self._ids = Tokens(text, job.tokenizer) if job.tokenizer else text
        self._starts = np.array(self._ids.starts)
        data.require_sample(self._ids, paths, job.window)

    def __len__(self) -> int:
        return len(self._ids)

    def __str__(self) -> str:
        tokens = f" in {len(self):,} tokens" if self._job.tokenizer else ""
        packed = f", {len(self._starts):,} packed document(s)" if self._job.packed else ""
        return f"{self._bytes / 1e6:,.1f} MB of {'raw ' * self.is_raw}text{tokens}{packed}"

    def training_size(self) -> int:
        cfg, unit = self._job.cfg, self._ids.unit
        size = data.training_size(self._ids, cfg.data.held_out, self._job.window)
        most = (size - 1) // self._job.tokens_per_step
        if not cfg.data.repeat and cfg.train.steps > most:
            raise UsageError(
                f"data.repeat is false, and the {size:,} {unit} to train on last {most:,} of the "
                f"{cfg.train.steps:,} steps. Give more text, or lower train.steps."
            )
        return size

    def training_starts(self, done: int) -> Iterator[np.ndarray]:
        """Where the rows of each step begin, after the first `done` steps."""
        train, end, window = self._job.cfg.train, self.training_size(), self._job.window
        size, steps = train.batch_size, range(done, train.steps)
        if self._job.cfg.data.repeat:
            return (data.random_starts(end, size, window, train.seed, step) for step in steps)
        order = data.disjoint_starts(end, window, train.seed)
        return (order[step * size : (step + 1) * size] for step in steps)

    def settings(self, cfg: DictConfig) -> settings.Settings:
        """Those of a run on this corpus, whose `cfg` has the job's model and data."""
        job = self._job
        return settings.of(
            cfg,
            self._sha256,
            vocabulary=job.vocabulary,
            tokenizer_sha256=job.tokenizer.sha256 if job.tokenizer else None,
            split_sha256=self._split_sha256 if job.tokenizer or job.packed else None,
        )

    def _documents(self, starts: np.ndarray) -> np.ndarray:
        places = starts[:, None] + np.arange(self._job.window)
        numbers = np.searchsorted(self._starts, places, side="right")
        return (numbers - numbers[:, :1]).astype(np.int32)

    def batch(self, starts: np.ndarray, layout: Layout) -> Batch:
        """The rows that begin at `starts`, on the devices."""
        shape = len(starts), self._job.window
        tokens = layout.batch(shape, lambda rows: self._ids.windows(starts[rows], shape[1]))
        if not self._job.packed:
            return tokens
        return Packed(tokens, layout.batch(shape, lambda rows: self._documents(starts[rows])))
