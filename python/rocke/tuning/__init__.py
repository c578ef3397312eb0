"""Finds the fastest kernel for your problems, and keeps the results. See docs/tuning.md."""

from rocke._native import Timing as Timing
from rocke._native import TunedProblem as TunedProblem
from rocke.catalogue import problem as problem
from rocke.tuning._csv import read_problems as read_problems
from rocke.tuning._ranker import train as train
from rocke.tuning._store import Store as Store
from rocke.tuning._tune import Outcome as Outcome
from rocke.tuning._tune import tune as tune
