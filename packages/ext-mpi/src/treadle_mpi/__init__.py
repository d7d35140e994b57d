"""Data-parallel Treadle runs under mpiexec."""

from treadle_mpi._plugin import MPI

__all__ = ["MPI"]
