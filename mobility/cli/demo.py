"""`mobility demo`"""

from typing import Annotated

from typer import Option


def run_demo(
    out: Annotated[str, Option(description="The output directory for the data, models and reports.")] = "mobility-demo",
) -> None:
    """Simulate a city and its travellers, train on Ray, predict, and compare with baselines."""
    from mobility.cli.display import print_table
    from mobility.pipelines import demo

    for title, rows, report_location in demo.run_demo(out):
        print(f"\n{title}")
        print_table(rows)
        print(f"Report: {report_location}")
