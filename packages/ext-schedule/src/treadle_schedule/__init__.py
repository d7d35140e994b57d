"""Hyperparameter schedules and weight averaging for Treadle."""

from treadle_schedule._average import AverageWeights
from treadle_schedule._schedule import Schedule

__all__ = ["AverageWeights", "Schedule"]
