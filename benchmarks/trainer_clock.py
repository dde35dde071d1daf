"""Times the epochs of a transformers `Trainer`."""

import time

import torch
import transformers
from setting import DEVICE

from packtrain.planner.gpu_memory import reset_peak_memory


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.epoch_seconds = []

    def on_epoch_begin(self, *_, **__):
        reset_peak_memory(DEVICE)
        self._started = time.perf_counter()

    def on_epoch_end(self, *_, **__):
        torch.get_device_module(DEVICE).synchronize()
        self.epoch_seconds.append(time.perf_counter() - self._started)
