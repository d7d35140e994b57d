"""Libraries that only some plugins need."""

import importlib

from treadle import ConfigError, Trainer


def require_extra(trainer: Trainer, module: str, extra: str) -> None:
    """Import it now, so that its absence shows before the first step."""
    try:
        with trainer.isolated():  # importing it may draw random numbers
            importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0].replace("PIL", "pillow")
        raise ConfigError(
            f"{library} is needed and cannot be imported ({error}). Run: pip install {library} "
            f'(or, in a checkout: pip install packages/core "packages/ext-monitoring[{extra}]")'
        ) from None
