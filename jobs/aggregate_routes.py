"""`mobility routes aggregate` as a Ray job, with the same flags. See configs/aggregate_routes.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("routes", "aggregate")
