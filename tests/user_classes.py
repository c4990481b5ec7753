"""A user's own subclasses, as the manual describes them. The format 1 fixtures were saved with these definitions."""

import numpy as np

import ad_companion as adc
from ad_companion.detectors.base import Detector


class PumpCurve(adc.Physics):
    """Pressure is proportional to flow."""

    def fit(self, readings):
        self.ratio_ = (readings["pressure"] / readings["flow"]).mean()
        return self

    def predict(self, readings):
        return {"pressure": self.ratio_ * readings["flow"]}


class MedianDistance(Detector):
    """The distance of each reading from its training median."""

    def _fit(self, record, split):
        known = record.readings[:split]
        self.warmup_ = self.history_ = 0
        self.centres_ = known.median().to_numpy()
        self.limits_ = 3 * np.fmax(known.std().to_numpy(), self.resolution_)

    def _deviations(self, record):
        return (record.readings.to_numpy() - self.centres_) / self.limits_
