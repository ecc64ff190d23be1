"""`mobility routes score` as a Ray job, with the same flags. See configs/score_routes.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("routes", "score")
