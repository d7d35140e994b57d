"""Modules wired as a graph. Import `DAG` from `treadle_dag.numpy` or `treadle_dag.torch`."""

__all__: list[str] = []
