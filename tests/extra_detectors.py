"""A researcher's own detectors, which tests name by their dotted paths."""

from dataclasses import dataclass

import numpy as np

from ad_companion.detectors.base import Detector


@dataclass(repr=False, eq=False)
class LaggedChange(Detector):
    """The change of each reading over `window` rows, relative to its standard deviation in training."""

    window: int = 3

    def _compute_changes(self, record):
        changes = record.readings.diff(self.window).to_numpy()
        return np.where(record.rows_since_break[:, None] >= self.window, changes, np.nan)

    def _fit(self, record, split):
        self.warmup_ = self.history_ = self.window
        self.limits_ = 3 * np.fmax(np.nanstd(self._compute_changes(record)[:split], axis=0), self.resolution_)

    def _deviations(self, record):
        return self._compute_changes(record) / self.limits_


class RejectingDetector(LaggedChange):
    """Raises ValueError on any data."""

    def _fit(self, record, split):
        raise ValueError("this detector accepts no data")
