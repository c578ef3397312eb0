"""Times ops beside their peers. See docs/tuning.md."""

from rocke.benchmark._measure import Measurement as Measurement
from rocke.benchmark._measure import Report as Report
from rocke.benchmark._measure import bench as bench
from rocke.benchmark._plot import plot as plot
