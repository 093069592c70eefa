"""The `forecast` command. Every command imports this module, so its imports are deferred."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Any one of --workers to --mission may be a range, 1..64, or a list, 2,4,8. The exit "
        "status is 1 if no value meets the limit. Without FILE, only reliability is computed."
    )
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="saved profiles or Spark event logs")
    add("--workers", metavar="N", help="cores in the pool (default: as measured)")
    add("--scale", metavar="X", help="multiple of the largest measured input (default: 1)")
    add("--partitions", metavar="N", help="tasks in each stage (default: as measured)")
    add("--arrival-rate", metavar="RATE", help="runs that arrive and share the pool, such as 6/h")
    add("--mttf", metavar="TIME", help="a worker's mean time to failure, such as 3h")
    add("--mttr", metavar="TIME", help="its mean time to repair (default: none)")
    add("--mission", metavar="TIME", help="how long a worker must last (default: one run)")
    add("--sla", metavar="TIME", help="the limit on the 95th percentile, such as 10m")
    add("--reliability", metavar="CHANCE", help="the minimum probability of surviving the mission")
    add("--sizes", metavar="A,B,...", help="each run's input size (default: the records read)")
    add("--seed", type=int, default=0, help="the simulation's random seed (default: 0)")
    add("--runs", type=int, metavar="N", help="how many runs to simulate")
    add("--plot", metavar="FILE", help="draw the curve, as .png, .svg or .pdf")
    add("--pnml", metavar="FILE", help="export the model as a Petri net")


def run_forecast_command(arguments: Namespace) -> int:
    from pytest_oop.forecast.sweep.command import run_forecast_command

    return run_forecast_command(arguments)
