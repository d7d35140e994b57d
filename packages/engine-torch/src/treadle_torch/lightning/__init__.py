"""Train a LightningModule as it is. It needs the extra `lightning`."""

from treadle_torch.lightning._updater import LightningUpdater

__all__ = ["LightningUpdater"]
