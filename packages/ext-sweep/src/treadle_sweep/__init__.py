"""`treadle sweep`: one config, trained with many settings and seeds."""

__all__: list[str] = []
